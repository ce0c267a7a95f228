/* A file system that goes wrong, for LD_PRELOAD. Its locks do nothing. It counts each change below FAULT_FOLDER:
   the process is killed at change number KILL_AT, and the disk is full from number FULL_FROM on. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

enum { FINE, FULL, KILLED };
static int changes;

static int fate(const char *path) {
  const char *folder = getenv("FAULT_FOLDER"), *kill_at = getenv("KILL_AT"), *full_from = getenv("FULL_FROM");
  if (!folder || strncmp(path, folder, strlen(folder))) return FINE;
  int number = changes++;
  return kill_at && number == atoi(kill_at) ? KILLED : full_from && number >= atoi(full_from) ? FULL : FINE;
}

static int fate_of_open(int file) {
  char name[32], path[4096] = "";
  snprintf(name, sizeof name, "/proc/self/fd/%d", file);
  return readlink(name, path, sizeof path - 1) < 0 ? FINE : fate(path);
}

static int fails(int outcome) {
  if (outcome == KILLED) raise(SIGKILL);
  if (outcome == FULL) errno = ENOSPC;
  return outcome == FULL;
}

ssize_t write(int file, const void *data, size_t size) {
  int outcome = fate_of_open(file);
  ssize_t written = REAL(write)(file, data, outcome == FINE ? size : size / 2);
  return fails(outcome) ? -1 : written;
}

int fsync(int file) { return fails(fate_of_open(file)) ? -1 : REAL(fsync)(file); }
int rename(const char *from, const char *to) { return fails(fate(to)) ? -1 : REAL(rename)(from, to); }
int link(const char *from, const char *to) { return fails(fate(to)) ? -1 : REAL(link)(from, to); }

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
  return fails(fate(to)) ? -1 : REAL(linkat)(from_folder, from, to_folder, to, flags);
}

int flock(int file, int operation) { return 0; }
int lockf(int file, int command, off_t length) { return 0; }

int fcntl64(int file, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void *argument = va_arg(rest, void *);
  va_end(rest);
  if (command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW) return 0;
  return REAL(fcntl64)(file, command, argument);
}

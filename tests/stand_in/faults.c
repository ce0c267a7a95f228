/* A file system that goes wrong, for LD_PRELOAD. Its locks do nothing. It counts each change below FAULT_FOLDER:
   the process is killed at change number KILL_AT, and the disk is full from number FULL_FROM on.
   With BARE set it is like gcsfuse or SMB there: it has no hard or symbolic links and no permissions, and it cannot
   rename a folder, rename without replacing, or sync a folder. */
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

static int is_below(const char *path) {
  const char *folder = getenv("FAULT_FOLDER");
  return folder && !strncmp(path, folder, strlen(folder));
}

static int lacks(const char *path, int error) {
  if (!getenv("BARE") || !is_below(path)) return 0;
  errno = error;
  return 1;
}

static int is_folder(const char *path) {
  struct stat found;
  return !stat(path, &found) && S_ISDIR(found.st_mode);
}

static int fate(const char *path) {
  const char *kill_at = getenv("KILL_AT"), *full_from = getenv("FULL_FROM");
  if (!is_below(path)) return FINE;
  int number = changes++;
  return kill_at && number == atoi(kill_at) ? KILLED : full_from && number >= atoi(full_from) ? FULL : FINE;
}

static const char *path_of(int file) {
  static __thread char path[4096];
  char name[32];
  snprintf(name, sizeof name, "/proc/self/fd/%d", file);
  ssize_t size = readlink(name, path, sizeof path - 1);
  path[size < 0 ? 0 : size] = 0;
  return path;
}

static int fails(int outcome) {
  if (outcome == KILLED) raise(SIGKILL);
  if (outcome == FULL) errno = ENOSPC;
  return outcome == FULL;
}

ssize_t write(int file, const void *data, size_t size) {
  int outcome = fate(path_of(file));
  ssize_t written = REAL(write)(file, data, outcome == FINE ? size : size / 2);
  return fails(outcome) ? -1 : written;
}

int fsync(int file) {
  const char *path = path_of(file);
  return fails(fate(path)) || (is_folder(path) && lacks(path, EINVAL)) ? -1 : REAL(fsync)(file);
}

int rename(const char *from, const char *to) {
  return fails(fate(to)) || (is_folder(from) && lacks(to, EOPNOTSUPP)) ? -1 : REAL(rename)(from, to);
}

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
  return flags && lacks(to, EINVAL) ? -1 : REAL(renameat2)(from_folder, from, to_folder, to, flags);
}

int link(const char *from, const char *to) {
  return lacks(to, EOPNOTSUPP) || fails(fate(to)) ? -1 : REAL(link)(from, to);
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
  return lacks(to, EOPNOTSUPP) || fails(fate(to)) ? -1 : REAL(linkat)(from_folder, from, to_folder, to, flags);
}

int symlink(const char *from, const char *to) { return lacks(to, EOPNOTSUPP) ? -1 : REAL(symlink)(from, to); }
int chmod(const char *path, mode_t mode) { return lacks(path, EPERM) ? -1 : REAL(chmod)(path, mode); }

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

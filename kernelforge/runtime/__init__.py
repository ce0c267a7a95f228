"""What a server imports. It never compiles or downloads, and writes only the miss log that it is given."""

"""What a server imports. It never compiles, downloads or writes."""

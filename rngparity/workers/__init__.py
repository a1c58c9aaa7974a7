"""Worker processes, and copying a program and the caller's settings to one."""

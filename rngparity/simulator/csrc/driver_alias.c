// nvFuser's Python opens the driver as "libcuda.so". This empty library has that soname and depends
// on runtime.c's, so that symbols looked up through it are found there.

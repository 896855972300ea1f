// Stands in for a libcudart or a libnccl, of which a profiler wants only the version.
int VERSION_FUNCTION(int* version) {
  *version = VERSION;
  return 0;
}

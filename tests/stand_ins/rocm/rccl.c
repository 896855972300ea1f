int ncclGetVersion(int* version) {
  *version = 22606;
  return 0;
}

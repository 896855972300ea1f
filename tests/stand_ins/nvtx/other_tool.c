// Another NVTX tool, which prints each mark.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static void print_mark(const char* name) {
  printf("the other tool saw %s\n", name);
  fflush(stdout);
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const NvtxExportTableCallbacks* callbacks = get_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable slots;
  unsigned size;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &slots, &size)) return 0;
  *slots[NVTX_CBID_CORE_MarkA] = (NvtxFunctionPointer)print_mark;
  return 1;
}

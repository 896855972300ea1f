// Compiles only if marey's view of NVTX agrees with NVIDIA's headers.
#include <nvtx3/nvToolsExt.h>

#include <type_traits>

#include "record/hooks/nvtx_abi.h"

using namespace marey::nvtx;

#define SAME_NUMBER(ours, theirs) static_assert(int64_t{ours} == int64_t{theirs})
#define CORE_SLOT(name) SAME_NUMBER(k##name, NVTX_CBID_CORE_##name)
#define DOMAIN_SLOT(name) SAME_NUMBER(kDomain##name, NVTX_CBID_CORE2_Domain##name)
#define SAME_FIELD(Ours, ours, Theirs, theirs)                     \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs)); \
  static_assert(sizeof(Ours::ours) == sizeof(Theirs::theirs))
#define ATTRIBUTE(ours, theirs) SAME_FIELD(Attributes, ours, nvtxEventAttributes_t, theirs)

SAME_NUMBER(kCallbackTable, NVTX_ETID_CALLBACKS);
SAME_NUMBER(kCoreModule, NVTX_CB_MODULE_CORE);
SAME_NUMBER(kDomainModule, NVTX_CB_MODULE_CORE2);

CORE_SLOT(MarkEx);
CORE_SLOT(MarkA);
CORE_SLOT(MarkW);
CORE_SLOT(RangeStartEx);
CORE_SLOT(RangeStartA);
CORE_SLOT(RangeStartW);
CORE_SLOT(RangeEnd);
CORE_SLOT(RangePushEx);
CORE_SLOT(RangePushA);
CORE_SLOT(RangePushW);
CORE_SLOT(RangePop);

DOMAIN_SLOT(MarkEx);
DOMAIN_SLOT(RangeStartEx);
DOMAIN_SLOT(RangeEnd);
DOMAIN_SLOT(RangePushEx);
DOMAIN_SLOT(RangePop);
DOMAIN_SLOT(RegisterStringA);
DOMAIN_SLOT(RegisterStringW);
DOMAIN_SLOT(CreateA);
DOMAIN_SLOT(CreateW);

SAME_NUMBER(kAscii, NVTX_MESSAGE_TYPE_ASCII);
SAME_NUMBER(kWide, NVTX_MESSAGE_TYPE_UNICODE);
SAME_NUMBER(kRegistered, NVTX_MESSAGE_TYPE_REGISTERED);

SAME_NUMBER(kUnsigned64, NVTX_PAYLOAD_TYPE_UNSIGNED_INT64);
SAME_NUMBER(kSigned64, NVTX_PAYLOAD_TYPE_INT64);
SAME_NUMBER(kDouble, NVTX_PAYLOAD_TYPE_DOUBLE);
SAME_NUMBER(kUnsigned32, NVTX_PAYLOAD_TYPE_UNSIGNED_INT32);
SAME_NUMBER(kSigned32, NVTX_PAYLOAD_TYPE_INT32);
SAME_NUMBER(kFloat, NVTX_PAYLOAD_TYPE_FLOAT);

static_assert(sizeof(Attributes) == NVTX_EVENT_ATTRIB_STRUCT_SIZE);
ATTRIBUTE(version, version);
ATTRIBUTE(size, size);
ATTRIBUTE(category, category);
ATTRIBUTE(color_type, colorType);
ATTRIBUTE(color, color);
ATTRIBUTE(payload_type, payloadType);
ATTRIBUTE(payload, payload);
ATTRIBUTE(message_type, messageType);
ATTRIBUTE(message, message);

SAME_FIELD(CallbackTable, size, NvtxExportTableCallbacks, struct_size);
SAME_FIELD(CallbackTable, get_functions, NvtxExportTableCallbacks, GetModuleFunctionTable);
static_assert(std::is_same_v<GetExportTable, NvtxGetExportTableFunc_t>);

template <typename Module>
using GetFunctions = int (*)(Module, NvtxFunctionTable*, unsigned int*);
static_assert(sizeof(NvtxCallbackModule) == sizeof(int));
static_assert(std::is_same_v<decltype(CallbackTable::get_functions), GetFunctions<int>>);
static_assert(std::is_same_v<decltype(NvtxExportTableCallbacks::GetModuleFunctionTable),
                             GetFunctions<NvtxCallbackModule>>);

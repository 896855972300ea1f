// A library that uses NVTX as any other would: through NVIDIA's headers, knowing no tool.
#include <math.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static nvtxEventAttributes_t named(const char* name) {
  nvtxEventAttributes_t attributes = {.version = NVTX_VERSION, .size = sizeof(attributes)};
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  return attributes;
}

int push(const char* name) { return nvtxRangePushA(name); }
int push_wide(const wchar_t* name) { return nvtxRangePushW(name); }
int pop(void) { return nvtxRangePop(); }
nvtxRangeId_t start(const char* name) { return nvtxRangeStartA(name); }
void end(nvtxRangeId_t range) { nvtxRangeEnd(range); }
void mark(const char* name) { nvtxMarkA(name); }
void mark_wide(const wchar_t* name) { nvtxMarkW(name); }

static void use_in_each_call(const nvtxEventAttributes_t* attributes, nvtxDomainHandle_t domain) {
  nvtxMarkEx(attributes);
  nvtxRangePushEx(attributes);
  nvtxRangePop();
  nvtxRangeEnd(nvtxRangeStartEx(attributes));
  nvtxDomainMarkEx(domain, attributes);
  nvtxDomainRangePushEx(domain, attributes);
  nvtxDomainRangePop(domain);
  nvtxDomainRangeEnd(domain, nvtxDomainRangeStartEx(domain, attributes));
}

void use_every_kind_of_string(void) {
  nvtxMarkA("plain");
  nvtxRangePushA("plain");
  nvtxRangePop();
  nvtxRangeEnd(nvtxRangeStartA("plain"));
  nvtxMarkW(L"plain wide \u00e9");
  nvtxRangePushW(L"plain wide \u00e9");
  nvtxRangePop();
  nvtxRangeEnd(nvtxRangeStartW(L"plain wide \u00e9"));

  // NVTX lets a caller reuse its buffers as soon as a call returns.
  char buffer[32] = "narrow";
  const nvtxDomainHandle_t narrow = nvtxDomainCreateA(buffer);
  const nvtxDomainHandle_t wide = nvtxDomainCreateW(L"wide \u57df");
  nvtxEventAttributes_t attributes = named(strcpy(buffer, "ascii"));
  use_in_each_call(&attributes, narrow);
  attributes.messageType = NVTX_MESSAGE_TYPE_UNICODE;
  attributes.message.unicode = L"wide \U0001f600";
  use_in_each_call(&attributes, wide);
  attributes.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  attributes.message.registered = nvtxDomainRegisterStringA(narrow, strcpy(buffer, "registered"));
  strcpy(buffer, "overwritten");
  use_in_each_call(&attributes, narrow);
  attributes.message.registered = nvtxDomainRegisterStringW(wide, L"registered wide \u20ac");
  use_in_each_call(&attributes, wide);
  nvtxDomainDestroy(narrow);
  nvtxDomainDestroy(wide);
}

#define MARK_WITH(name, type, member, value)           \
  do {                                                 \
    nvtxEventAttributes_t attributes = named(name);    \
    memset(&attributes.payload, 0xff, sizeof(double)); \
    attributes.payloadType = type;                     \
    attributes.payload.member = value;                 \
    nvtxMarkEx(&attributes);                           \
  } while (0)

void use_every_kind_of_payload(void) {
  MARK_WITH("uint64", NVTX_PAYLOAD_TYPE_UNSIGNED_INT64, ullValue, UINT64_MAX);
  MARK_WITH("int64", NVTX_PAYLOAD_TYPE_INT64, llValue, INT64_MIN);
  MARK_WITH("double", NVTX_PAYLOAD_TYPE_DOUBLE, dValue, 0.1);
  MARK_WITH("uint32", NVTX_PAYLOAD_TYPE_UNSIGNED_INT32, uiValue, 4000000000u);
  MARK_WITH("int32", NVTX_PAYLOAD_TYPE_INT32, iValue, -7);
  MARK_WITH("float", NVTX_PAYLOAD_TYPE_FLOAT, fValue, 1.5f);
  MARK_WITH("infinite", NVTX_PAYLOAD_TYPE_DOUBLE, dValue, INFINITY);
  MARK_WITH("none", NVTX_PAYLOAD_UNKNOWN, llValue, 1);
  MARK_WITH("of a later version", 99, llValue, 1);
}

void use_no_names(void) {
  const nvtxDomainHandle_t domain = nvtxDomainCreateA(NULL);
  nvtxDomainCreateW(NULL);
  nvtxDomainRegisterStringW(domain, NULL);
  nvtxMarkA(NULL);
  nvtxMarkW(NULL);
  nvtxRangePushA(NULL);
  nvtxRangePop();
  nvtxRangeEnd(nvtxRangeStartW(NULL));
  use_in_each_call(NULL, NULL);
  nvtxEventAttributes_t attributes = named(NULL);
  for (int type = NVTX_MESSAGE_UNKNOWN; type <= NVTX_MESSAGE_TYPE_REGISTERED + 1; ++type) {
    attributes.messageType = type;
    use_in_each_call(&attributes, domain);
  }
  attributes.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  attributes.message.registered = nvtxDomainRegisterStringA(domain, NULL);
  use_in_each_call(&attributes, domain);
}

static void* push_in_pairs(void* count) {
  for (size_t index = 0; index < *(size_t*)count; ++index) {
    nvtxRangePushA("outer");
    nvtxRangePushA("inner");
    nvtxRangePop();
    nvtxRangePop();
    nvtxRangeEnd(nvtxRangeStartA("started"));
  }
  return NULL;
}

void run_threads(size_t thread_count, size_t rounds) {
  pthread_t threads[thread_count];
  for (size_t index = 0; index < thread_count; ++index) {
    if (pthread_create(&threads[index], NULL, push_in_pairs, &rounds)) abort();
  }
  for (size_t index = 0; index < thread_count; ++index) pthread_join(threads[index], NULL);
}

static atomic_size_t rounds_made;

static void* never_stop(void* unused) {
  for (size_t one = 1;; ++rounds_made) {
    nvtxDomainRegisterStringA(nvtxDomainCreateA("busy"), "busy");
    push_in_pairs(&one);
  }
  return unused;
}

size_t count_rounds(void) { return rounds_made; }

void keep_calling(void) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, never_stop, NULL)) abort();
}

static void say_goodbye(void) {
  nvtxRangePop();
  use_every_kind_of_string();
  puts("goodbye");
}

// These calls come after Python has been finalised.
void call_at_exit(void) { atexit(say_goodbye); }

// The part of rocprofiler-sdk 1.0 that is missing from the headers that we can install.
#pragma once

#include <rocprofiler-sdk/agent.h>
#include <rocprofiler-sdk/buffer.h>
#include <rocprofiler-sdk/hip/api_args.h>
#include <rocprofiler-sdk/marker/api_args.h>
#include <rocprofiler-sdk/registration.h>

// These two were cut down, and lost their C linkage.
extern "C" {
#include <rocprofiler-sdk/buffer_tracing.h>
#include <rocprofiler-sdk/callback_tracing.h>
}

struct SdkCopyRecord {
  uint64_t size;
  rocprofiler_buffer_tracing_kind_t kind;
  rocprofiler_memory_copy_operation_t operation;
  rocprofiler_async_correlation_id_t correlation_id;
  rocprofiler_thread_id_t thread_id;
  rocprofiler_timestamp_t start_timestamp, end_timestamp;
  rocprofiler_agent_id_t dst_agent_id, src_agent_id;
  uint64_t bytes;
  rocprofiler_address_t dst_address, src_address;
};
static_assert(sizeof(SdkCopyRecord) == 96 && offsetof(SdkCopyRecord, bytes) == 72);

struct SdkCopyData {
  uint64_t size;
  rocprofiler_timestamp_t start_timestamp, end_timestamp;
  rocprofiler_agent_id_t dst_agent_id, src_agent_id;
  uint64_t bytes;
  rocprofiler_address_t dst_address, src_address;
};

struct SdkDispatchData {
  uint64_t size;
  rocprofiler_timestamp_t start_timestamp, end_timestamp;
  rocprofiler_kernel_dispatch_info_t dispatch_info;
};

extern "C" {
rocprofiler_status_t rocprofiler_get_version(uint32_t* major, uint32_t* minor, uint32_t* patch);
rocprofiler_status_t rocprofiler_get_timestamp(rocprofiler_timestamp_t* timestamp);
rocprofiler_status_t rocprofiler_create_context(rocprofiler_context_id_t* context);
rocprofiler_status_t rocprofiler_start_context(rocprofiler_context_id_t context);
rocprofiler_status_t rocprofiler_stop_context(rocprofiler_context_id_t context);
rocprofiler_status_t rocprofiler_query_callback_tracing_kind_operation_name(
    rocprofiler_callback_tracing_kind_t kind, rocprofiler_tracing_operation_t operation,
    const char** name, uint64_t* name_length);
}

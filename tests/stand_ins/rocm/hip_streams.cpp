// Streams, events, and capture into graphs. Where HIP would quietly ruin a capture, this aborts.
#include <utility>

#include "hip_runtime.h"

namespace {

bool is_null(hipStream_t handle) { return !handle || handle == hipStreamLegacy; }

void synchronise(const std::vector<hipStream_t>& streams) {
  ++sim::dial("syncs");
  for (hipStream_t stream : sim::live_streams()) {
    ihipGraph* graph = stream->captured_into;
    if (graph && graph->mode == hipStreamCaptureModeGlobal &&
        sim::capture_mode != hipStreamCaptureModeRelaxed) {
      sim::fail("a thread that is not relaxed synchronised during a graph capture");
    }
  }
  for (hipStream_t stream : streams) {
    if (stream->captured_into) sim::fail("a stream was synchronised during its graph capture");
  }
  for (hipStream_t stream : streams) sim::finish(*stream->queue);
}

std::vector<hipStream_t> on_this_device(bool only_blocking) {
  std::vector<hipStream_t> found;
  for (hipStream_t stream : sim::live_streams()) {
    if (stream->queue->device != sim::current_device) continue;
    if (stream->is_blocking || !only_blocking) found.push_back(stream);
  }
  return found;
}

}  // namespace

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  TRACE(hipStreamCreateWithFlags, stream, flags);
  *stream = sim::create_stream(sim::current_device, !(flags & hipStreamNonBlocking));
  return call.exit(hipSuccess);
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  TRACE(hipStreamDestroy, stream);
  sim::finish(*sim::resolve(stream)->queue);
  stream->is_destroyed = true;
  return call.exit(hipSuccess);
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  TRACE(hipStreamSynchronize, stream);
  synchronise(stream ? std::vector{sim::resolve(stream)} : on_this_device(true));
  return call.exit(hipSuccess);
}

hipError_t hipDeviceSynchronize() {
  TRACE(hipDeviceSynchronize);
  synchronise(on_this_device(false));
  return call.exit(hipSuccess);
}

hipError_t hipEventCreate(hipEvent_t* event) {
  TRACE(hipEventCreate, event);
  *event = new ihipEvent_t;
  return call.exit(hipSuccess);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  TRACE(hipEventRecord, event, stream);
  event->captured_into = sim::resolve(stream)->captured_into;
  sim::enqueue(sim::resolve(stream), {sim::Work::kBarrier});
  return call.exit(hipSuccess);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  TRACE(hipStreamWaitEvent, stream, event, flags);
  if (event->captured_into) sim::resolve(stream)->captured_into = event->captured_into;
  sim::enqueue(sim::resolve(stream), {sim::Work::kBarrier});
  return call.exit(hipSuccess);
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  TRACE(hipStreamBeginCapture, stream, mode);
  if (is_null(stream)) return call.exit(hipErrorStreamCaptureUnsupported);
  sim::resolve(stream)->captured_into = new ihipGraph{{}, mode};
  return call.exit(hipSuccess);
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* pGraph) {
  TRACE(hipStreamEndCapture, stream, pGraph);
  *pGraph = sim::resolve(stream)->captured_into;
  if (!*pGraph) return call.exit(hipErrorIllegalState);
  for (hipStream_t joined : sim::live_streams()) {
    if (joined->captured_into == *pGraph) joined->captured_into = nullptr;
  }
  return call.exit(hipSuccess);
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* pCaptureStatus) {
  TRACE(hipStreamIsCapturing, stream, pCaptureStatus);
  for (hipStream_t other : sim::live_streams()) {
    if (is_null(stream) && other->is_blocking && other->captured_into) {
      return call.exit(hipErrorStreamCaptureImplicit);
    }
  }
  bool is_capturing = sim::resolve(stream)->captured_into;
  *pCaptureStatus = is_capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return call.exit(hipSuccess);
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  TRACE(hipThreadExchangeStreamCaptureMode, mode);
  std::swap(*mode, sim::capture_mode);
  return call.exit(hipSuccess);
}

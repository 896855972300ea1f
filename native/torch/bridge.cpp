// Passes torch's RecordFunction callbacks to the recorder. Compiled on the user's machine against
// the installed torch, whose C++ interface changes between releases.
#include <ATen/record_function.h>

#include "source_api.h"

namespace {

const marey::SourceApi* api;
at::CallbackHandle handle;

// Torch keeps this on the record and hands it to whichever thread ends it.
struct Context final : at::ObserverContext {
  explicit Context(marey::Token begun) : token(begun) {}
  marey::Token token;
};

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& record) {
  const auto category = record.scope() == at::RecordScope::USER_SCOPE ? marey::Category::kAnnotation
                                                                      : marey::Category::kOperator;
  const marey::AutogradField autograd{record.seqNr(),
                                      static_cast<uint32_t>(record.forwardThreadId()),
                                      static_cast<uint32_t>(record.threadId())};
  const marey::Token token =
      api->begin(category, record.name(), autograd.sequence >= 0 ? &autograd : nullptr);
  return token.captures == 0 ? nullptr : std::make_unique<Context>(token);
}

void on_end(const at::RecordFunction& record, at::ObserverContext* context) {
  if (context != nullptr) api->end(static_cast<Context*>(context)->token, record.isAsync());
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void marey_attach(const marey::SourceApi* core) {
  api = core;
  if (handle == 0) handle = at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end));
}

extern "C" __attribute__((visibility("default"))) void marey_detach() {
  if (handle != 0) at::removeCallback(handle);
  handle = 0;
}

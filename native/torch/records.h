// What both torch libraries share. They are compiled on the user's machine against the installed
// torch, whose C++ interface changes between releases.
#pragma once

#include <ATen/record_function.h>

#include "source_api.h"

#define MAREY_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

const marey::SourceApi* api;
at::CallbackHandle handle;

// Torch keeps this on the record and hands it to whichever thread ends it.
struct Context final : at::ObserverContext {
  Context(marey::Token begun, void* seen) : token(begun), observed(seen) {}
  marey::Token token;
  void* observed;
};

// Calls begin(the operator, where to put what observed it).
template <class Begin>
std::unique_ptr<at::ObserverContext> start(const at::RecordFunction& record, Begin begin) {
  const bool is_range = record.scope() == at::RecordScope::USER_SCOPE;
  const marey::AutogradField autograd{record.seqNr(),
                                      static_cast<uint32_t>(record.forwardThreadId()),
                                      static_cast<uint32_t>(record.threadId())};
  const marey::Operator op{is_range ? marey::Category::kAnnotation : marey::Category::kOperator,
                           record.name(), autograd.sequence >= 0 ? &autograd : nullptr};
  void* observed = nullptr;
  const marey::Token token = begin(op, &observed);
  if (token.captures == 0 && observed == nullptr) return nullptr;
  return std::make_unique<Context>(token, observed);
}

void on_end(const at::RecordFunction& record, at::ObserverContext* kept) {
  const auto* context = static_cast<Context*>(kept);
  if (context == nullptr) return;
  api->end(context->token, record.isAsync());
  if (context->observed != nullptr) api->end_observed(context->observed);
}

}  // namespace

MAREY_EXPORT void marey_connect(const marey::SourceApi* core) { api = core; }

MAREY_EXPORT void marey_detach() {
  if (handle != 0) at::removeCallback(handle);
  handle = 0;
}

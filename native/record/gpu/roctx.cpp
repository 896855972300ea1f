// ROCTX's ranges and marks, which both of AMD's tracers report in the same terms.
#include <unordered_map>

#include "record/gpu/back_ends.h"
#include "record/interpreter/annotations.h"

namespace marey::roctx {
namespace {

// A range that is pushed deeper than this is recorded as a mark.
constexpr size_t kDeepestStack = 64, kMostStartedRanges = 1 << 20;

// It has no destructor, because libraries annotate their own.
struct Stack {
  uint32_t session;
  size_t depth;
  Token tokens[kDeepestStack];
};
thread_local Stack stack;

auto& started = *new std::unordered_map<uint64_t, Token>;  // Guarded by fork_safe_mutex().

Token begin(const char* message, AnnotationKind kind) {
  if (!is_wanted(kNvtx)) return {};
  return begin_annotation({message == nullptr ? "" : message, "", ValueTag::kNull, 0}, kind);
}

void end(const Token& token) {
  if (token.captures != 0) end_annotation(token);
}

void push(Stack& own, const char* message) {
  if (own.depth < kDeepestStack) {
    own.tokens[own.depth] = begin(message, AnnotationKind::kPushed);
  } else {
    begin(message, AnnotationKind::kMark);
  }
  ++own.depth;
}

void start(uint64_t range, const char* message) {
  const Token token = begin(message, AnnotationKind::kStarted);
  std::lock_guard lock(fork_safe_mutex());
  if (token.captures != 0 && started.size() < kMostStartedRanges) started[range] = token;
}

void stop(uint64_t range) {
  std::unique_lock lock(fork_safe_mutex());
  const auto entry = started.extract(range);
  lock.unlock();
  if (entry) end(entry.mapped());
}

}  // namespace

void record(uint32_t operation, const char* message, uint64_t range) {
  Stack& own = stack;
  // What was pushed or popped while the tracer was off is never told.
  if (const uint32_t session = rocm_tracer.session;
      std::exchange(own.session, session) != session) {
    own.depth = 0;
  }
  without_exceptions(rocm_tracer, [&] {
    if (operation == kMark) begin(message, AnnotationKind::kMark);
    if (operation == kPush) push(own, message);
    if (operation == kPop && own.depth > 0 && --own.depth < kDeepestStack) {
      end(own.tokens[own.depth]);
    }
    if (operation == kStart) start(range, message);
    if (operation == kStop) stop(range);
  });
}

}  // namespace marey::roctx

// NVTX's injection entry point. Each library that uses NVTX calls it once, and keeps our functions.
#include <pthread.h>

#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "record/core/utf8.h"
#include "record/hooks/nvtx_abi.h"
#include "record/hooks/hooks.h"

namespace marey::nvtx {
namespace {

constexpr size_t kMostStartedRanges = 1 << 20;

// Domains and registered strings are handed out as pointers to these texts.
using Text = const std::string*;

// Never destroyed, because libraries annotate their own destructors.
struct Shared {
  std::mutex mutex;
  std::unordered_set<std::string> texts;
  std::unordered_map<uint64_t, Token> started;
  std::atomic<uint64_t> last_range{0};
};
Shared& shared = *new Shared;

struct Stack {
  Text domain;
  std::vector<Token> tokens;
};

// Unlike a thread_local object, this outlives the main thread's destructors.
const pthread_key_t stacks_key = [] {
  const auto unlock = [] { shared.mutex.unlock(); };
  pthread_atfork([] { shared.mutex.lock(); }, unlock, unlock);
  pthread_key_t key;
  pthread_key_create(&key, [](void* stacks) { delete static_cast<std::vector<Stack>*>(stacks); });
  return key;
}();

std::vector<Token>& stack_of(Text domain) {
  auto* stacks = static_cast<std::vector<Stack>*>(pthread_getspecific(stacks_key));
  if (stacks == nullptr) pthread_setspecific(stacks_key, stacks = new std::vector<Stack>);
  for (Stack& stack : *stacks) {
    if (stack.domain == domain) return stack.tokens;
  }
  return stacks->emplace_back(Stack{domain, {}}).tokens;
}

std::string utf8_of(const wchar_t* wide) {
  std::string text;
  for (; wide != nullptr && *wide != 0; ++wide) append_character(text, *wide);
  return text;
}

std::string utf8_of(const char* text) { return text == nullptr ? "" : text; }

template <class Character>
Text intern(const Character* characters) {
  std::string text = utf8_of(characters);
  std::lock_guard lock(shared.mutex);
  return &*shared.texts.insert(std::move(text)).first;
}

void read_payload(const Attributes& attributes, Annotation& annotation) {
  const char* bytes = reinterpret_cast<const char*>(&attributes.payload);
  const auto set = [&](ValueTag type, auto value) {
    annotation.payload_type = type;
    std::memcpy(&annotation.payload, &value, 8);
  };
  switch (attributes.payload_type) {
    case kUnsigned64:
      if (attributes.payload >> 63) return set(ValueTag::kFloat, double(attributes.payload));
      [[fallthrough]];
    case kSigned64:
      return set(ValueTag::kInteger, attributes.payload);
    case kUnsigned32:
      return set(ValueTag::kInteger, int64_t{load<uint32_t>(bytes)});
    case kSigned32:
      return set(ValueTag::kInteger, int64_t{load<int32_t>(bytes)});
    case kDouble:
      return set(ValueTag::kFloat, attributes.payload);
    case kFloat:
      return set(ValueTag::kFloat, double{load<float>(bytes)});
  }
}

Token begin(Text domain, const Attributes* attributes, AnnotationKind kind) {
  const HookSink* sink = hook_sink.load(std::memory_order_acquire);
  if (sink == nullptr || !sink->is_wanted()) return {};
  Annotation annotation{"", domain ? std::string_view(*domain) : "", ValueTag::kNull, 0};
  std::string converted;
  if (attributes != nullptr && attributes->size >= sizeof(Attributes)) {
    read_payload(*attributes, annotation);
    const void* message = attributes->message;
    switch (message == nullptr ? 0 : attributes->message_type) {
      case kAscii:
        annotation.name = static_cast<const char*>(message);
        break;
      case kWide:
        annotation.name = converted = utf8_of(static_cast<const wchar_t*>(message));
        break;
      case kRegistered:
        annotation.name = *static_cast<Text>(message);
    }
  }
  return sink->begin(annotation, kind);
}

void end(const Token& token) {
  if (token.captures != 0) hook_sink.load(std::memory_order_acquire)->end(token);
}

void mark(Text domain, const Attributes* attributes) {
  begin(domain, attributes, AnnotationKind::kMark);
}

// The stack is kept up even with no capture, so that a later pop ends the right range.
int push(Text domain, const Attributes* attributes) {
  std::vector<Token>& stack = stack_of(domain);
  stack.push_back(begin(domain, attributes, AnnotationKind::kPushed));
  return stack.size() - 1;
}

int pop(Text domain) {
  std::vector<Token>& stack = stack_of(domain);
  if (stack.empty()) return -1;
  end(stack.back());
  stack.pop_back();
  return stack.size();
}

uint64_t start_range(Text domain, const Attributes* attributes) {
  const uint64_t id = ++shared.last_range;
  const Token token = begin(domain, attributes, AnnotationKind::kStarted);
  if (token.captures == 0) return id;
  std::lock_guard lock(shared.mutex);
  // Beyond this they are being leaked, and are shown as unfinished.
  if (shared.started.size() < kMostStartedRanges) shared.started.emplace(id, token);
  return id;
}

void end_range(Text, uint64_t id) {
  std::unique_lock lock(shared.mutex);
  const auto range = shared.started.extract(id);
  lock.unlock();
  if (range) end(range.mapped());
}

template <auto function>
auto in_default_domain(const Attributes* attributes) {
  return function(nullptr, attributes);
}

template <auto function, MessageType type>
auto with_message(const void* message) {
  const Attributes attributes{0, sizeof attributes, 0, 0, 0, 0, 0, 0, type, message};
  return function(nullptr, &attributes);
}

template <class Character>
Text register_string(Text, const Character* characters) {
  return intern(characters);
}

class Slots {
 public:
  Slots(const CallbackTable& table, int module) {
    if (table.get_functions(module, &slots_, &count_) == 0) count_ = 0;
  }

  template <class Handler>
  void fill(unsigned int slot, Handler* handler) {
    if (slot >= count_ || slots_[slot] == nullptr) return;
    *slots_[slot] = reinterpret_cast<Function>(handler);
  }

 private:
  Function** slots_ = nullptr;
  unsigned int count_ = 0;
};

void fill_slots(const CallbackTable& table) {
  Slots core(table, kCoreModule);
  core.fill(kMarkEx, in_default_domain<mark>);
  core.fill(kMarkA, with_message<mark, kAscii>);
  core.fill(kMarkW, with_message<mark, kWide>);
  core.fill(kRangeStartEx, in_default_domain<start_range>);
  core.fill(kRangeStartA, with_message<start_range, kAscii>);
  core.fill(kRangeStartW, with_message<start_range, kWide>);
  core.fill(kRangeEnd, +[](uint64_t id) { end_range(nullptr, id); });
  core.fill(kRangePushEx, in_default_domain<push>);
  core.fill(kRangePushA, with_message<push, kAscii>);
  core.fill(kRangePushW, with_message<push, kWide>);
  core.fill(kRangePop, +[] { return pop(nullptr); });

  Slots domains(table, kDomainModule);
  domains.fill(kDomainMarkEx, mark);
  domains.fill(kDomainRangeStartEx, start_range);
  domains.fill(kDomainRangeEnd, end_range);
  domains.fill(kDomainRangePushEx, push);
  domains.fill(kDomainRangePop, pop);
  domains.fill(kDomainRegisterStringA, register_string<char>);
  domains.fill(kDomainRegisterStringW, register_string<wchar_t>);
  domains.fill(kDomainCreateA, intern<char>);
  domains.fill(kDomainCreateW, intern<wchar_t>);
}

}  // namespace
}  // namespace marey::nvtx

MAREY_HOOK int InitializeInjectionNvtx2(marey::nvtx::GetExportTable get_table) {
  using namespace marey::nvtx;
  const auto* table = static_cast<const CallbackTable*>(get_table(kCallbackTable));
  if (table == nullptr) return 0;
  fill_slots(*table);
  return 1;
}

// What a separately compiled source, such as the torch bridge, calls to record. No GIL is needed.
#pragma once

#include "format.h"

namespace marey {

// All that is needed to end an event, on any thread. Whoever began the event keeps it.
struct Token {
  uint32_t captures = 0;  // One bit for each capture that holds the beginning.
  uint32_t epoch = 0;     // Tells those captures from later ones that got the same bits.
  uint32_t thread = 0;
  uint32_t number = 0;
};

struct Operator {
  Category category;
  const char* name;
  const AutogradField* autograd;  // Or null.
};

struct SourceApi {
  // Sets `observed` if observers saw the operator start. It must then go to `end_observed`.
  Token (*begin)(const Operator& op, void** observed);
  // For the captures that want shapes. `inputs` and `args` are the payloads of those fields.
  Token (*begin_detailed)(const Operator& op, std::string_view inputs, std::string_view args);
  void (*end)(const Token& token, bool detached);
  void (*end_observed)(void* observed);
  bool (*wants_allocations)();
  void (*allocation)(const char* name, const AllocationField& allocation);
};

}  // namespace marey

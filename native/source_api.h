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

struct SourceApi {
  Token (*begin)(Category category, const char* name, const AutogradField* autograd);
  void (*end)(const Token& token, bool detached);
};

}  // namespace marey

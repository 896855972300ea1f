// Where this version of CPython keeps the parts of a frame that the sampler reads.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct FrameLayout {
  size_t size;
  size_t code;
  size_t previous;
  size_t globals;
  size_t owner;
  char owned_by_generator;
  char first_shim_owner;  // Owners from here up mark entry frames that run no code.
};

extern const struct FrameLayout marey_frame_layout;

#ifdef __cplusplus
}
#endif

// Records the ranges and marks that a program makes through NVTX or ROCTX.
#pragma once

#include "record/hooks/hooks.h"

namespace marey {

Token begin_annotation(const Annotation& annotation, AnnotationKind kind);
void end_annotation(const Token& token);

}  // namespace marey

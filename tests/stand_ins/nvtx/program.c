// A program with no Python in it, for `marey run` to have as a child.
#include <stddef.h>
#include <stdio.h>

void use_every_kind_of_string(void);
void run_threads(size_t thread_count, size_t rounds);

int main(void) {
  use_every_kind_of_string();
  run_threads(2, 10);
  puts("done");
  return 0;
}

// Writes one buffer's worth of device records into the captures that they belong to.
#pragma once

#include "record/gpu/tracer.h"
#include "record/interpreter/names.h"

namespace marey {

struct Work {
  Name name;
  uint64_t start, end;  // On the vendor's clock.
  DeviceField place;
  bool is_launched = true;  // Not so for overhead.
  GraphField graph{};
};

class Delivery {
 public:
  explicit Delivery(Tracer& tracer);
  ~Delivery();

  // Null if its launch was not seen. Valid until the next call.
  const LaunchFacts* launch_of(uint64_t correlation);
  // Valid until the next call. `text` must stay as it is for the whole delivery.
  Name name_of(Category category, const char* text);
  // `fields` may be one of the kinds that follow the device field.
  void add(Work work, FieldBuffer& fields);
  // Whether these can be the times of a record.
  bool is_plausible(uint64_t start, uint64_t end) const { return fit_for(start, end) != nullptr; }
  void count_unknown() { ++unknown_; }

 private:
  struct KnownName {
    const char* text;
    uint64_t key;
  };

  const ClockFit* fit_for(uint64_t start, uint64_t end) const;
  Token token_of(const Work& work, const LaunchFacts* launch);
  void write(const Work& work, const Token& token, const LaunchFacts* launch, Fields fields);

  Tracer& tracer_;
  ThreadState& thread_;
  const ClockFits fits_;
  uint64_t found_id_ = 0;
  bool is_found_ = false;
  LaunchFacts found_{};
  uint64_t unknown_ = 0;
  std::pair<Category, const char*> named_{};
  KnownName known_names_[256] = {};
};

// One row on a device's timeline. Its times are in the writer's ticks for kInterval, and on the
// monotonic clock for kSystemInterval.
void write_interval(Writer& writer, RecordKind kind, const Name& name, uint64_t start, uint64_t end,
                    Fields fields);

// "Memcpy HtoD (Pageable -> Device)", as Kineto names copies. Directions are numbered as CUPTI's.
enum class Direction : uint8_t {
  kUnknown = 0,
  kHostToDevice = 1,
  kDeviceToHost = 2,
  kDeviceToDevice = 8,
  kHostToHost = 9,
};
const char* host_or_device_copy_name(Direction direction);

}  // namespace marey

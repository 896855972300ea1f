#include "record/gpu/delivery.h"

namespace marey {

Delivery::Delivery(Tracer& tracer)
    : tracer_(tracer), thread_(this_thread()), fits_(tracer.clock.fits()) {
  ++tracer_.deliveries_begun;
}

Delivery::~Delivery() {
  tracer_.count(&Counters::device_unknown, unknown_);
  ++tracer_.deliveries_ended;
}

const LaunchFacts* Delivery::launch_of(uint64_t correlation) {
  if (std::exchange(found_id_, correlation) != correlation) {
    is_found_ = tracer_.launches.find(correlation, found_);
  }
  return is_found_ ? &found_ : nullptr;
}

Name Delivery::name_of(Category category, const char* text) {
  if (text == nullptr || *text == '\0') text = "unnamed kernel";
  KnownName& known = known_names_[reinterpret_cast<uintptr_t>(text) * 0x9e3779b97f4a7c15 >> 56];
  if (known.text != text) known = {text, hash_bytes(text, static_cast<uint64_t>(category))};
  named_ = {category, text};
  const auto describe = [](const void* source, std::string& out) {
    const auto* named = static_cast<const decltype(named_)*>(source);
    out = named->second;
    return named->first;
  };
  return {known.key, describe, &named_};
}

Token Delivery::token_of(const Work& work, const LaunchFacts* launch) {
  if (launch != nullptr) return {launch->captures, launch->epoch};
  if (work.graph.graph == 0) return {};
  // Before 13.1, CUPTI gives graphs' kernels wrong ids from the second session on.
  tracer_.has_stray_graph_work = true;
  const uint64_t packed = tracer_.last_graph_token;
  return {static_cast<uint32_t>(packed), static_cast<uint32_t>(packed >> 32)};
}

void Delivery::add(Work work, FieldBuffer& fields) {
  const uint64_t id = work.place.correlation;
  const LaunchFacts* launch = launch_of(id);
  Token token = token_of(work, launch);
  const uint32_t forcing = work.end == 0 && work.graph.graph == 0 ? tracer_.forcing_for.load() : 0;
  if (forcing != 0 && launch == nullptr) return;  // It began after the stop of these captures.
  // Cut short, it stays awaited by those who forced the flush, and is untimed for the others.
  const bool stays_awaited = forcing != 0 && tracer_.launches.keep_awaited_by(id, forcing);
  if (stays_awaited) token.captures &= ~forcing;
  if (launch != nullptr) work.place.correlation = launch->call;
  fields.add(FieldTag::kDevice, work.place);
  if (work.graph.graph != 0) fields.add(FieldTag::kGraph, work.graph);
  write(work, token, launch, fields.fields());
  // Last, since a stop that sees this goes on to close the file.
  if (work.is_launched && !stays_awaited) tracer_.launches.count_record(id);
}

const ClockFit* Delivery::fit_for(uint64_t start, uint64_t end) const {
  for (const ClockFit* each : {&fits_.vendor, &fits_.counter, &fits_.system}) {
    if (start <= end && each->is_plausible(start) && each->is_plausible(end)) return each;
  }
  return nullptr;
}

void Delivery::write(const Work& work, const Token& token, const LaunchFacts* launch,
                     Fields fields) {
  const ClockFit* fit = fit_for(work.start, work.end);
  const WritingGuard guard(thread_);
  const uint32_t open = routing.open;
  const uint32_t process_wide = tracer_.holders & open & routing.process_wide;
  uint32_t captures = started_by(token.epoch, token.captures & open);

  if (fit == nullptr) {
    if (launch == nullptr) captures |= process_wide;
    for (; captures != 0; captures &= captures - 1) {
      ++routing.captures[__builtin_ctz(captures)]->pool().counters.device_untimed;
    }
    return;
  }
  const auto [start_ns, end_ns] = fit->to_ns(work.start, work.end);
  for (uint32_t rest = process_wide & ~captures; rest != 0; rest &= rest - 1) {
    const Capture& capture = *routing.captures[__builtin_ctz(rest)];
    const bool takes_all = tracer_.accepting_all.load(std::memory_order_relaxed) & capture.bit();
    if (takes_all || capture.wanted_at(tracer_.source, start_ns)) captures |= capture.bit();
  }

  for_each_writer(thread_, captures, [&, from = start_ns, to = end_ns](Writer& writer, uint32_t) {
    if (fit == &fits_.counter && writer.clock() == ClockKind::kCounter) {
      write_interval(writer, RecordKind::kInterval, work.name, work.start, work.end, fields);
    } else {
      write_interval(writer, RecordKind::kSystemInterval, work.name, from, to, fields);
    }
  });
}

void write_interval(Writer& writer, RecordKind kind, const Name& name, uint64_t start, uint64_t end,
                    Fields fields) {
  char bytes[128];
  std::memcpy(bytes, &end, 8);
  std::memcpy(bytes + 8, fields.data, fields.size);
  Moment moment(writer.clock(), start);
  writer.event(kind, name, 0, {bytes, fields.size + 8, fields.size + 8}, moment);
}

const char* host_or_device_copy_name(Direction direction) {
  switch (direction) {
    case Direction::kHostToDevice:
      return "Memcpy HtoD (Host -> Device)";
    case Direction::kDeviceToHost:
      return "Memcpy DtoH (Device -> Host)";
    case Direction::kDeviceToDevice:
      return "Memcpy DtoD (Device -> Device)";
    case Direction::kHostToHost:
      return "Memcpy HtoH (Host -> Host)";
    default:
      return "Memcpy (Unknown)";
  }
}

}  // namespace marey

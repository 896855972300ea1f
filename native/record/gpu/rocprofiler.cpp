#include "record/gpu/back_ends.h"
#include "record/gpu/calls.h"
#include "record/gpu/delivery.h"

#include <unordered_set>

namespace marey::rocprofiler {
namespace {

constexpr size_t kBufferSize = 256 << 10;

// Guarded by fork_safe_mutex(), which is taken once for each symbol or buffer.
struct Tables {
  Registration registration{};
  std::string failure;
  std::unordered_set<std::string> names;
  std::unordered_map<uint64_t, const char*> kernels;
  std::unordered_map<uint64_t, int32_t> gpus;
  std::unordered_map<uint64_t, int64_t> streams{{0, 0}};
};
Tables& tables = *new Tables;

FlushBuffer flush_buffer;
GetTimestamp read_clock;
uint64_t buffer;
std::atomic<bool> is_finalised{false};
std::atomic<bool> is_connected{false};  // A context that is always on calls back between sessions.

template <class Result>
Result result_of(const CallbackRecord& record, size_t result_size) {
  const char* payload = static_cast<const char*>(record.payload);
  return load<Result>(payload + load<uint64_t>(payload) - result_size);
}

void on_symbol(CallbackRecord record, uint64_t*, void*) {
  if (record.operation != kSymbolRegistered || record.phase != kEnter) return;
  const auto& symbol = *static_cast<const KernelSymbol*>(record.payload);
  std::string_view name = symbol.name == nullptr ? "" : symbol.name;
  if (name.size() > 3 && name.substr(name.size() - 3) == ".kd") name.remove_suffix(3);
  without_exceptions(rocm_tracer, [&] {
    std::lock_guard lock(fork_safe_mutex());
    tables.kernels[symbol.kernel] = tables.names.emplace(name).first->c_str();
  });
}

void on_call(CallbackRecord record, uint64_t*, void*) {
  const VendorCall* call = find_call(rocm_tracer.runtime_calls, record.operation);
  if (call == nullptr || !is_connected) return;
  const CallSite site{*call, static_cast<uint32_t>(record.operation), record.correlation,
                      static_cast<const char*>(record.payload)};
  without_exceptions(rocm_tracer, [&] {
    if (record.phase == kEnter) return enter_call(rocm_tracer, site);
    leave_call(rocm_tracer, site, result_of<int32_t>(record, kHipResultSize) != 0);
  });
}

void on_roctx(CallbackRecord record, uint64_t*, void*) {
  // A started range has its id only once the call returns.
  const bool is_start = record.operation == roctx::kStart;
  if (!is_connected || (record.phase == kEnter) == is_start) return;
  const char* argument = static_cast<const char*>(record.payload) + sizeof(uint64_t);
  roctx::record(
      record.operation, load<const char*>(argument),
      is_start ? result_of<uint64_t>(record, kRoctxResultSize) : load<uint64_t>(argument));
}

void on_work(CallbackRecord record, uint64_t*, void*) {
  if (record.phase != kEnter || !is_connected) return;
  const Role role = record.kind == kDispatchCalls ? Role::kKernel : Role::kTransfer;
  without_exceptions(rocm_tracer, [&] { expect_record(rocm_tracer, record.correlation, role); });
}

// Looks things up for one buffer, and takes the lock only for what that buffer has not yet needed.
class Lookups {
 public:
  const char* kernel(uint64_t id) { return find(kernels_, tables.kernels, id, nullptr); }
  int32_t gpu(uint64_t agent) {
    return rocm_tracer.ordinal_of(find(gpus_, tables.gpus, agent, -1));
  }

  // Streams share hardware queues, so only the launching call knows the stream.
  int64_t stream(const LaunchFacts* launch) {
    const auto [known, is_new] = streams_.try_emplace(launch == nullptr ? 0 : launch->stream);
    if (!is_new) return known->second;
    std::lock_guard lock(fork_safe_mutex());
    const int64_t next = tables.streams.size();
    return known->second = tables.streams.try_emplace(known->first, next).first->second;
  }

 private:
  template <class Map>
  typename Map::mapped_type find(Map& own, const Map& shared, uint64_t key,
                                 typename Map::mapped_type missing) {
    const auto [known, is_new] = own.try_emplace(key, missing);
    if (!is_new) return known->second;
    std::lock_guard lock(fork_safe_mutex());
    if (const auto found = shared.find(key); found != shared.end()) known->second = found->second;
    return known->second;
  }

  decltype(Tables::kernels) kernels_;
  decltype(Tables::gpus) gpus_;
  decltype(Tables::streams) streams_;
};

bool starts_with(const char* text, std::string_view start) {
  return text != nullptr && std::strncmp(text, start.data(), start.size()) == 0;
}

// The kernel does not say which way it copies, but the call did.
const char* name_of_copy_by_kernel(const LaunchFacts* launch) {
  constexpr Direction kByCopyKind[] = {Direction::kHostToHost, Direction::kHostToDevice,
                                       Direction::kDeviceToHost, Direction::kDeviceToDevice};
  const bool is_known = launch != nullptr && launch->copy_kind < std::size(kByCopyKind);
  return is_known ? host_or_device_copy_name(kByCopyKind[launch->copy_kind]) : "Memcpy (by kernel)";
}

void add_dispatch(Delivery& delivery, Lookups& lookups, const DispatchRecord& record) {
  const LaunchFacts* launch = delivery.launch_of(record.correlation);
  const char* text = lookups.kernel(record.kernel);
  const bool is_fill = starts_with(text, "__amd_rocclr_fillBuffer");
  FieldBuffer fields;
  Name name;
  if (is_fill || starts_with(text, "__amd_rocclr_copyBuffer")) {  // HIP's own kernels.
    name = is_fill ? delivery.name_of(Category::kMemset, "Memset (Device)")
                   : delivery.name_of(Category::kMemcpy, name_of_copy_by_kernel(launch));
    fields.add(FieldTag::kTransfer, TransferField{launch ? launch->bytes : 0, 0, -1, -1});
  } else {
    name = delivery.name_of(Category::kKernel, text);
    KernelField kernel{{}, {}, 0, record.shared_memory, 0};
    for (int axis = 0; axis < 3; ++axis) {
      const uint64_t group = std::max(record.workgroup[axis], 1u);
      kernel.block[axis] = group;
      kernel.grid[axis] = (record.grid[axis] + group - 1) / group;
    }
    fields.add(FieldTag::kKernel, kernel);
  }
  const DeviceField place{std::max(lookups.gpu(record.agent), 0), lookups.stream(launch),
                          static_cast<int64_t>(record.correlation)};
  delivery.add({name, record.start, record.end, place}, fields);
}

void add_copy(Delivery& delivery, Lookups& lookups, const CopyRecord& record) {
  constexpr Direction kDirections[] = {Direction::kUnknown, Direction::kHostToHost,
                                       Direction::kHostToDevice, Direction::kDeviceToHost,
                                       Direction::kDeviceToDevice};
  const Direction direction = kDirections[record.direction <= 4 ? record.direction : 0];
  const int32_t from = lookups.gpu(record.source_agent), to = lookups.gpu(record.target_agent);
  const bool is_peer = from >= 0 && to >= 0 && from != to;
  FieldBuffer fields;
  fields.add(FieldTag::kTransfer,
             TransferField{record.bytes, 0, is_peer ? from : -1, is_peer ? to : -1});
  const DeviceField place{from >= 0 ? from : std::max(to, 0),
                          lookups.stream(delivery.launch_of(record.correlation)),
                          static_cast<int64_t>(record.correlation)};
  delivery.add({delivery.name_of(Category::kMemcpy, host_or_device_copy_name(direction)),
                record.start, record.end, place},
               fields);
}

void on_buffer(uint64_t, uint64_t, RecordHeader** headers, size_t count, void*, uint64_t dropped) {
  if (!is_connected) return;
  without_exceptions(rocm_tracer, [&] {
    static std::atomic<uint64_t> dropped_before{0};  // The sdk gives the total so far.
    rocm_tracer.count(&Counters::device_dropped,
                      dropped - std::min(dropped, dropped_before.exchange(dropped)));
    Delivery delivery(rocm_tracer);
    Lookups lookups;
    for (size_t index = 0; index < count; ++index) {
      const RecordHeader& header = *headers[index];
      const uint32_t kind = header.category == kTracingCategory ? header.kind : 0;
      if (kind == kDispatches) {
        add_dispatch(delivery, lookups, *static_cast<const DispatchRecord*>(header.payload));
      } else if (kind == kCopies) {
        add_copy(delivery, lookups, *static_cast<const CopyRecord*>(header.payload));
      } else {
        delivery.count_unknown();
      }
    }
  });
}

int on_agents(uint32_t, const void** agents, size_t count, void*) {
  std::lock_guard lock(fork_safe_mutex());
  for (size_t index = 0; index < count; ++index) {
    const auto& agent = *static_cast<const Agent*>(agents[index]);
    if (agent.type == kGpuAgent) tables.gpus[agent.id] = agent.number_among_its_type;
  }
  return 0;
}

template <class Function, class... Arguments>
void call(void* library, const char* name, Arguments... arguments) {
  if (const int status = need_symbol<Function>(library, name)(arguments...)) {
    throw std::runtime_error(std::string(name) + " failed with status " + std::to_string(status));
  }
}

// Returns the context that sessions start and stop.
uint64_t set_up(void* library, bool is_always_on) {
  flush_buffer = need_symbol<FlushBuffer>(library, "rocprofiler_flush_buffer");
  read_clock = need_symbol<GetTimestamp>(library, "rocprofiler_get_timestamp");
  call<QueryAgents>(library, "rocprofiler_query_available_agents", kAgentVersion, on_agents,
                    kAgentSize, nullptr);
  const auto listen = [&](uint64_t context, CallbackKind kind, const int32_t* only, Callback to) {
    call<ConfigureCallbacks>(library, "rocprofiler_configure_callback_tracing_service", context,
                             kind, only, only == nullptr ? 0 : 1, to, nullptr);
  };
  // Kernels are named once, as they are loaded, so this context is always on.
  uint64_t symbols = 0, work = 0;
  call<CreateContext>(library, "rocprofiler_create_context", &symbols);
  listen(symbols, kCodeObjects, &kSymbolRegistered, on_symbol);

  call<CreateContext>(library, "rocprofiler_create_context", &work);
  listen(work, kHipCalls, nullptr, on_call);
  listen(work, kRoctxCalls, nullptr, on_roctx);
  listen(work, kDispatchCalls, &kEnqueued, on_work);
  listen(work, kCopyCalls, nullptr, on_work);
  call<CreateBuffer>(library, "rocprofiler_create_buffer", work, kBufferSize, kBufferSize / 2,
                     kLossless, on_buffer, nullptr, &buffer);
  for (const BufferKind kind : {kDispatches, kCopies}) {
    call<ConfigureBuffer>(library, "rocprofiler_configure_buffer_tracing_service", work, kind,
                          nullptr, 0, buffer);
  }
  call<StartContext>(library, "rocprofiler_start_context", symbols);
  if (is_always_on) call<StartContext>(library, "rocprofiler_start_context", work);
  return work;
}

// The sdk takes its settings only during this call, which may come on any thread.
int initialize(void* function_of_the_sdk, void*) {
  Dl_info sdk{};
  uint64_t context = 0;
  std::string failure;
  try {
    const char* path =
        dladdr(function_of_the_sdk, &sdk) ? sdk.dli_fname : "librocprofiler-sdk.so.1";
    void* library = dlopen(sdk.dli_fname = path, RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) throw std::runtime_error("its library could not be found");
    context = set_up(library, registration().is_always_on);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::lock_guard lock(fork_safe_mutex());
  tables.failure = failure;
  tables.registration.context = context;
  tables.registration.path = sdk.dli_fname;
  tables.registration.failure = failure.empty() ? nullptr : tables.failure.c_str();
  return failure.empty() ? 0 : -1;
}

}  // namespace

Registration registration() {
  std::lock_guard lock(fork_safe_mutex());
  return tables.registration;
}

ConfigureResult* configure(uint32_t version, const char*, uint32_t, ClientId* client) {
  static ConfigureResult result{sizeof result, initialize, [](void*) { is_finalised = true; },
                                nullptr};
  if (!is_wanted) return nullptr;
  std::lock_guard lock(fork_safe_mutex());
  const bool is_first = std::exchange(tables.registration.version, version) == 0;
  if (!is_first || version < kFirstStableVersion) return nullptr;
  tables.registration.is_always_on = version >= kFirstVersionThatCanHang;
  client->name = "marey";
  return &result;
}

void connect() {
  rocm_tracer.is_told_of_work = true;
  rocm_tracer.flush = [](bool) {
    if (!is_finalised) flush_buffer(buffer);
  };
  rocm_tracer.begin_session(read_clock, CLOCK_BOOTTIME, false);
  if (registration().is_always_on) rocm_tracer.flush.load()(false);  // What came between sessions.
  is_connected = true;
}

void disconnect() { is_connected = false; }

}  // namespace marey::rocprofiler

// Steps states and gradients that lie in pinned host memory, a piece at a time: while the kernel
// steps one piece in a slot on the GPU, later ones are copied up and earlier ones down.
//
// A kernel could reach the host itself, but it fills the link less well, and it holds all
// multiprocessors while it waits, where the copy engines leave them to other streams.
#include <map>
#include <numeric>

#include "core/slices.h"
#include "launch.cuh"

namespace fused_optim::cuda {
namespace {

constexpr int kSlots = 4;
// Smaller slots spend more on the start of each copy, and larger ones on the first and last piece.
// More streams are slower.
constexpr int64_t kSlotBytes = 16 << 20;
// Pieces are multiples of this many elements, which keeps all their arrays aligned.
constexpr int64_t kUnit = 64 * kBlockSize;

// What so many elements take in each array that is on the host.
std::array<int64_t, kArrayCount> host_bytes(const Job& job, int64_t count) {
  auto bytes = array_bytes(job, count);
  for (int array = 0; array < kArrayCount; ++array) {
    if (array == kGrad ? !job.grad_on_host : array == kWeight || !job.state_on_host)
      bytes[array] = 0;
  }
  return bytes;
}

// One for each thread and GPU, since a stream that has joined a graph's capture serves no other.
struct Link {
  cudaStream_t up = nullptr, down = nullptr;
  cudaEvent_t handover = nullptr, emptied[kSlots] = {};

  ~Link() {
    for (cudaStream_t stream : {up, down}) cudaStreamDestroy(stream);
    for (cudaEvent_t event : emptied) cudaEventDestroy(event);
    cudaEventDestroy(handover);
  }
};

class Pipeline {
 public:
  Pipeline(KernelId kernel, const Controls& controls, Queue queue, void* slots)
      : pieces_{kernel, {}, {}},
        controls_(controls),
        queue_(queue),
        slots_(static_cast<char*>(slots)),
        stream_(static_cast<cudaStream_t>(queue.stream)),
        link_(link()) {
    hand_over(stream_, link_.up);
  }

  // `unit_bytes` is what kUnit elements have on the host.
  void add(const Job& job, const Settings* settings, int64_t unit_bytes) {
    for (int64_t first = 0, count; first < job.size; first += count) {
      // The rest of a job that was cut always begins a new slot, and so a new launch.
      if (used_ + unit_bytes > kSlotBytes) send();
      count = smaller(job.size - first, (kSlotBytes - used_) / unit_bytes * kUnit);
      Job piece = slice_of(job, first, count);
      const auto bytes = host_bytes(piece, count);
      const auto room = host_bytes(piece, ceil_div(count, kUnit) * kUnit);
      for (int array = 0; array < kArrayCount; ++array) {
        if (bytes[array] == 0) continue;
        char* place = slots_ + sent_ % kSlots * kSlotBytes + used_;
        transfers_.push_back({std::exchange(piece.arrays[array], place), place, bytes[array],
                              array != kGrad || controls_.unscales});
        used_ += room[array];
      }
      pieces_.jobs.push_back(piece);
      pieces_.settings.push_back(settings);
    }
  }

  // For state that is stepped where it lies. Under WSL2, the GPU sees it at another address.
  void point_at_device_addresses(Job& job) {
    for (int array = kMoment; array < kArrayCount; ++array) {
      if (!job.arrays[array]) continue;
      cudaPointerAttributes attributes{};
      note(cudaPointerGetAttributes(&attributes, job.arrays[array]));
      if (attributes.type == cudaMemoryTypeHost) job.arrays[array] = attributes.devicePointer;
    }
  }

  // Later work on the caller's stream waits for the last copy.
  Error finish() {
    send();
    hand_over(link_.down, stream_);
    return error_;
  }

 private:
  struct Transfer {
    void *home, *slot;
    int64_t bytes;
    bool goes_back;
  };

  void note(cudaError_t error) {
    if (error_.empty()) error_ = describe(error);
  }

  Link& link() {
    thread_local std::map<int, Link> links;
    int device = 0;
    note(cudaGetDevice(&device));
    Link& own = links[device];
    const auto make = [&](auto& handle, auto create, unsigned flags) {
      if (!handle) note(create(&handle, flags));
    };
    make(own.up, cudaStreamCreateWithFlags, cudaStreamNonBlocking);
    make(own.down, cudaStreamCreateWithFlags, cudaStreamNonBlocking);
    make(own.handover, cudaEventCreateWithFlags, cudaEventDisableTiming);
    for (cudaEvent_t& event : own.emptied) {
      make(event, cudaEventCreateWithFlags, cudaEventDisableTiming);
    }
    return own;
  }

  void hand_over(cudaStream_t from, cudaStream_t to) {
    note(cudaEventRecord(link_.handover, from));
    note(cudaStreamWaitEvent(to, link_.handover));
  }

  void send() {
    const cudaEvent_t emptied = link_.emptied[sent_ % kSlots];
    if (sent_ >= kSlots) note(cudaStreamWaitEvent(link_.up, emptied));
    for (const auto& [home, slot, bytes, goes_back] : transfers_) {
      note(cudaMemcpyAsync(slot, home, bytes, cudaMemcpyDefault, link_.up));
    }
    hand_over(link_.up, stream_);
    // After an error, a slot may hold another piece's state.
    if (error_.empty()) error_ = step(pieces_, controls_, queue_);
    hand_over(stream_, link_.down);
    for (const auto& [home, slot, bytes, goes_back] : transfers_) {
      if (goes_back && error_.empty())
        note(cudaMemcpyAsync(home, slot, bytes, cudaMemcpyDefault, link_.down));
    }
    note(cudaEventRecord(emptied, link_.down));
    pieces_.jobs.clear();
    pieces_.settings.clear();
    transfers_.clear();
    used_ = 0;
    ++sent_;
  }

  Error error_;
  Batch pieces_;
  const Controls& controls_;
  Queue queue_;
  char* slots_;
  cudaStream_t stream_;
  Link& link_;
  std::vector<Transfer> transfers_;
  int64_t sent_ = 0, used_ = 0;
};

}  // namespace

int64_t slots_bytes() { return kSlots * kSlotBytes; }

Error step_offloaded(const Batch& batch, const Controls& controls, Queue queue, void* slots) {
  Pipeline pipeline(batch.kernel, controls, queue, slots);
  Batch rest{batch.kernel, {}, {}};
  for (size_t i = 0; i < batch.jobs.size(); ++i) {
    const Job& job = batch.jobs[i];
    const auto bytes = host_bytes(job, kUnit);
    const int64_t unit_bytes = std::accumulate(bytes.begin(), bytes.end(), int64_t(0));
    if (job.travels && unit_bytes > 0) {
      pipeline.add(job, batch.settings[i], unit_bytes);
    } else {
      rest.jobs.push_back(job);
      if (job.state_on_host) pipeline.point_at_device_addresses(rest.jobs.back());
      rest.settings.push_back(batch.settings[i]);
    }
  }
  const Error error = pipeline.finish();
  return error.empty() ? step(rest, controls, queue) : error;
}

}  // namespace fused_optim::cuda

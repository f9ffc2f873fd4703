// Takes the place of the CUDA runtime and of all kernels in the core module, so that its host code runs without a GPU.
// Device memory is host memory. A launch runs nothing, and is described in JSON to a listener in mock_gpu.py.
//
// This file must define every function of the runtime that the host code calls. If one is missing, the linker takes it
// from the real runtime, and then reports all the others as defined twice.
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "host/kernels.hpp"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace deep_ep {
namespace {

constexpr size_t kMostPinnedBytes = 32 << 20;
void (*listener)(const char* json);

// The description of one launch: a flat JSON object of numbers. The key of an address starts with "&".
class Launch {
 public:
  Launch(const std::string& kernel, cudaStream_t stream) {
    text_ << R"({"kernel": ")" << kernel << '"';
    add("stream", intptr_t(stream));
  }
  void send() { listener((text_.str() + "}").c_str()); }

  Launch& add(const std::string& name, int64_t number) {
    text_ << ", \"" << name << "\": " << number;
    return *this;
  }
  Launch& at(const std::string& name, const void* address) { return add("&" + name, intptr_t(address)); }
  Launch& add(const std::string& name, const Matrix& matrix) {
    at(name, matrix.data).add(name + ".row_bytes", matrix.row_bytes);
    return add(name + ".row_stride", matrix.row_stride).add(name + ".word_stride", matrix.word_stride);
  }
  Launch& add(const std::string& name, const Payload& payload) {
    add(name + ".rows", payload.rows).add(name + ".indices", payload.indices);
    return add(name + ".weights", payload.weights).add(name + ".scales", payload.scales);
  }
  Launch& add(const Context& context) {
    for (int i = 0; i < Signature::kWords; ++i) add("signature." + std::to_string(i), context.signature.words[i]);
    add("status", intptr_t(context.status)).add("failure", intptr_t(context.failure));
    return add("traced", context.trace != nullptr).add("shrink", context.shrink);
  }
  Launch& add(const Experts& experts) {
    return add("local_experts", experts.per_rank).add("topk", experts.topk).add("id_bytes", experts.id_bytes());
  }
  Launch& add(const Route& route) {
    add("tokens", route.tokens).add("most_rows", route.most_rows).at("outbound", route.summary);
    return at("inbound", route.receive_entries).at("rank_prefix", route.rank_prefix);
  }
  Launch& add(const ExpertGroups& groups) {
    add("alignment", groups.alignment).at("counts", groups.counts).at("prefix", groups.prefix);
    return at("first_rows", groups.first_rows).at("total_counts", groups.total_counts);
  }
  Launch& add(const Transfer& p) {
    add(p.context).add(p.route).add(p.groups).add("in", p.in).add("out", p.out);
    return at("metadata", p.source_metadata.metadata).at("local", p.source_metadata.local);
  }
  Launch& add(const Exchange& p) {
    add(p.context).add(p.shape.experts).add("tokens", p.tokens).add("request_id", p.request_id);
    add("shares", p.shares);
    return at("x", p.x).at("ids", p.ids).at("returns", p.returns).at("wait_cycles", p.wait_cycles);
  }

 private:
  std::ostringstream text_;
};

void describe(Launch& launch, const LayoutParams& p) {
  launch.add(p.experts).add("tokens", p.tokens).at("ids", p.ids).at("per_rank", p.per_rank);
  launch.at("per_expert", p.per_expert).at("membership", p.membership);
}
void describe(Launch& launch, const OrdinalParams& p) {
  launch.add(p.experts).add("tokens", p.tokens).at("ids", p.ids).at("choices", p.choices);
  launch.at("per_expert", p.per_expert);
}
void describe(Launch& launch, const MapParams& p) {
  launch.add("tokens", p.tokens).at("map", p.map).at("ordinals", p.ordinals).at("per_expert", p.per_expert);
  launch.at("membership", p.membership);
}
void describe(Launch& launch, const RouteParams& p) {
  describe(launch, static_cast<const OrdinalParams&>(p));
  launch.add(p.context).add(p.route).add(p.groups).add("request_id", p.request_id).add("resumes", p.resumes);
  launch.at("membership", p.membership).at("copy_of_ids", p.copy_of_ids).add("numbers_choices", p.numbers_choices);
}
void describe(Launch& launch, const DispatchParams& p) {
  launch.add(p).add(p.experts).add("out_rows", p.out_rows).add("zeroes_padding", p.zeroes_padding);
  launch.add("follows_route", p.follows_route);
}
void describe(Launch& launch, const CombineParams& p) {
  launch.add(p).add("in_rows", p.in_rows).at("factors", p.factors);
  for (int i = 0; i < p.biases; ++i) launch.add("bias" + std::to_string(i), p.bias[i]);
}
void describe(Launch& launch, const WeighParams& p) {
  launch.add("count", p.count).add("rows", p.rows).add("gradients", p.gradients);
  launch.at("factors", p.factors).at("factor_gradients", p.factor_gradients);
}
void describe(Launch& launch, const LowLatencyDispatchParams& p) {
  launch.add(p).at("out", p.out).at("scales", p.scales).at("counts", p.counts).at("source_tokens", p.source_tokens);
  launch.at("ranges", p.ranges).at("total_counts", p.total_counts);
}
void describe(Launch& launch, const LowLatencyCombineParams& p) {
  launch.add(p).at("weights", p.weights).at("out", p.out);
}
void describe(Launch& launch, const MeetParams& p) { launch.add(p.context).add("is_first", p.is_first); }
void describe(Launch& launch, const SlotParams& p) {
  launch.add(p.context).at("mapping", p.mapping.experts).add("slot_bytes", p.slot_bytes);
  launch.add("slots", intptr_t(p.slots)).at("other", p.other);
}
void describe(Launch& launch, const MaskParams& p) {
  for (int rank = 0; rank < p.context.group.size(); ++rank) {
    launch.add("mask." + std::to_string(rank), p.mask.has(rank) - p.unmask.has(rank));
  }
  launch.at("mask_status", p.status);
}
void describe(Launch& launch, const ProbeParams& p) { launch.add(p.context).add("checks", p.checks); }
void describe(Launch& launch, const CleanParams& p) { launch.add(p.context); }
void describe(Launch& launch, const DrainParams& p) { launch.add(p.context); }
void describe(Launch& launch, const BreakOffParams& p) { launch.add(p.context).add("cause", int(p.cause)); }

// What the tables of kernels point to here, in place of a kernel's code.
struct MockKernel {
  std::string name;
  void (*describe)(Launch&, const void* params);
};

// Converts to a `Kernel` for any type of parameters.
struct Named {
  std::string name;

  template <class Params>
  operator Kernel<Params>() const {
    const auto describe_any = [](Launch& launch, const void* p) { describe(launch, *static_cast<const Params*>(p)); };
    const auto* kernel = new MockKernel{name, describe_any};
    return {kernel, kernel};
  }
};

CombineKernels combine_kernels(const std::string& prefix) {
  return {{Named{prefix + "combine bf16"}, Named{prefix + "combine fp16"}, Named{prefix + "combine fp32"}}};
}

cudaError_t allocate(void** memory, size_t bytes) {
  *memory = std::calloc(1, bytes);
  return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

}  // namespace

const Kernel<ProbeParams> kProbeKernel = Named{"probe"};
const Kernel<DrainParams> kDrainKernel = Named{"drain"};
const Kernel<BreakOffParams> kBreakOffKernel = Named{"break off"};
const NormalKernels kNormalKernels{Named{"layout"},
                                   Named{"ordinal"},
                                   Named{"map"},
                                   Named{"route"},
                                   {Named{"dispatch"}, Named{"expanded dispatch"}},
                                   Named{"mapped dispatch"},
                                   {combine_kernels(""), combine_kernels("expanded "), combine_kernels("summed ")},
                                   {Named{"weigh bf16"}, Named{"weigh fp16"}, Named{"weigh fp32"}}};
const LowLatencyKernels kLowLatencyKernels{
    {Named{"dispatch send"}, Named{"dispatch receive"}, Named{"low-latency dispatch"}},
    {{Named{"dispatch send bf16 to FP8"}, Named{"dispatch receive"}, Named{"low-latency dispatch bf16 to FP8"}},
     {Named{"dispatch send fp16 to FP8"}, Named{"dispatch receive"}, Named{"low-latency dispatch fp16 to FP8"}}},
    {{Named{"combine send"}, Named{"combine receive bf16"}, Named{"low-latency combine bf16"}},
     {Named{"combine send"}, Named{"combine receive fp16"}, Named{"low-latency combine fp16"}}},
    Named{"clean"},
    Named{"mask"}};

const TransferKernels kTransferKernels{Named{"meet"},    Named{"push"}, Named{"stage"},
                                       Named{"unstage"}, Named{"add"},  Named{"poison_sums"}};

EXPORTED void listen_to_launches(void (*function)(const char*)) { listener = function; }

// With the next four functions, tests write to the host status what a kernel would.
EXPORTED void report_counts(HostStatus* status, uint64_t request_id, int rows, const int* per_expert, int experts,
                            int bad_input_rank) {
  status->counts = {request_id, rows, 0, bad_input_rank < 0 ? kMaxRanks : bad_input_rank};
  std::copy_n(per_expert, experts, status->counts.per_expert);
}
EXPORTED void report_failure(Failure* failure, Cause cause, int reporter, int rank, const Signature* ours,
                             const Signature* theirs) {
  *failure = {cause, reporter, 0, RankSet::only(rank), 0, 0, 0, *ours, *theirs};
}
EXPORTED void report_failed_probe(HostStatus* status, int peer) { status->failed_probes = RankSet::only(peer); }
EXPORTED void report_bad_input(HostStatus* status, BadInput::Kind kind, int row, int limit, int value) {
  status->bad_input.entry = {kind, row, limit, value};
  ++status->bad_input.written;
}

extern "C" {

cudaError_t cudaLaunchKernel(const void* function, dim3 blocks, dim3 threads, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  const auto& kernel = *static_cast<const MockKernel*>(function);
  Launch launch(kernel.name, stream);
  launch.add("blocks", blocks.x * blocks.y).add("threads", threads.x).add("shared_bytes", shared_bytes);
  kernel.describe(launch, arguments[0]);
  launch.send();
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  std::memset(memory, value, bytes);
  if (stream != cudaStreamPerThread) Launch("memset", stream).at("memory", memory).add("bytes", bytes).send();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return allocate(reinterpret_cast<void**>(event), 1);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Launch("record", stream).add("event", intptr_t(event)).send(), cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return Launch("wait", stream).add("event", intptr_t(event)).send(), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

// The limits are those of an sm86 card, which has the least shared memory.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount            ? 82
           : attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? 99 << 10
           : attribute == cudaDevAttrL2CacheSize                  ? 6 << 20
                                                                  : 0;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate(memory, bytes); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) { return allocate(memory, bytes); }
cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
cudaError_t cudaHostRegister(void*, size_t bytes, unsigned) {
  return bytes > kMostPinnedBytes ? cudaErrorMemoryAllocation : cudaSuccess;
}
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
cudaError_t cudaHostGetDevicePointer(void** on_device, void* memory, unsigned) {
  return *on_device = memory, cudaSuccess;
}
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void*) { return *handle = {}, cudaSuccess; }
cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t, unsigned) { return allocate(memory, 1); }
cudaError_t cudaIpcCloseMemHandle(void* memory) { return cudaFree(memory); }

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr, int, int) { return *value = 0, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) { return *attributes = {}, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return *stream = nullptr, cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "out of memory"; }

}  // extern "C"
}  // namespace deep_ep

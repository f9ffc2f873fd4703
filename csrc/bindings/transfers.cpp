// Binds the two transfers of redundant experts.
#include "host/transfers.hpp"

#include "bindings/tensors.hpp"

namespace deep_ep {

namespace {

// The streams, the signature, the mapping's tensor, and the numbers of slots, local experts and blocks.
using TransferFields = std::tuple<py::tuple, SignatureWords, py::object, int, int, int>;
// The fields of SlotTensors.
using TensorFields = std::tuple<py::object, py::object, int64_t, size_t>;

SlotTensors as_slot_tensors(const TensorFields& fields) {
  const auto& [slots, experts, slot_bytes, offset] = fields;
  return {data_of(slots), data_of(experts), slot_bytes, offset};
}

// Calls `launches(transfer)` on the call's stream, without the GIL.
template <class Launches>
void run(const Window& window, const TransferFields& fields, Launches launches) {
  const auto& [where, signature, mapping, slots, local_experts, blocks] = fields;
  const Streams streams = as_streams(where);
  const SlotMapping slot_mapping{data_of<int32_t>(mapping), slots, local_experts};
  const ExpertTransfer transfer(window, streams.launch, as_signature(signature), slot_mapping, blocks);
  const py::gil_scoped_release unlocked;
  streams.run(window.device(), [&](cudaStream_t) { launches(transfer); });
}

void copy_weights(const Window& window, const TransferFields& fields, const std::vector<TensorFields>& tensors) {
  std::vector<SlotTensors> all;
  for (const TensorFields& each : tensors) all.push_back(as_slot_tensors(each));
  run(window, fields, [&](const ExpertTransfer& transfer) { transfer.copy_weights(all); });
}

void add_gradients(const Window& window, const TransferFields& fields, const TensorFields& tensor_fields,
                   Element of_slots, Element of_experts) {
  const SlotTensors tensors = as_slot_tensors(tensor_fields);
  run(window, fields, [&](const ExpertTransfer& transfer) { transfer.add_gradients(tensors, of_slots, of_experts); });
}

}  // namespace

void bind_transfers(py::module_& module) {
  module.def("copy_weights", &copy_weights);
  module.def("add_gradients", &add_gradients);
}

}  // namespace deep_ep

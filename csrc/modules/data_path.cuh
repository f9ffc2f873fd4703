// Chooses the types through which the kernels reach other ranks. The kernels take them as template parameters, so their
// bodies read the same for one node and for several.
#pragma once

#if DEEP_EP_ACROSS_NODES

#include "kernels/low_latency/packs.cuh"
#include "kernels/normal/combine_across_nodes.cuh"
#include "kernels/normal/dispatch_across_nodes.cuh"
#include "kernels/normal/routing_across_nodes.cuh"

namespace deep_ep {

struct DataPath {
  using Routing = GatewayRouting;
  using RowSource = FromLinks;
  using SumSink = ToLinks;
  using Delivery = Packs;
};

}  // namespace deep_ep

#else

#include "kernels/low_latency/fixed_places.cuh"
#include "kernels/normal/routing.cuh"
#include "kernels/normal/row_source.cuh"
#include "kernels/normal/sum_sink.cuh"

namespace deep_ep {

struct DataPath {
  using Routing = OneNodeRouting;
  using RowSource = FromInput;
  using SumSink = ToOutput;
  using Delivery = FixedPlaces;
};

}  // namespace deep_ep

#endif

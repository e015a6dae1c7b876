// The instructions of capability 9.0a that the symmetric product uses. Shared memory goes by its
// 32-bit addresses. A "box" is 64 x 64 float16 values, in rows of 128 bytes that are swizzled.
#pragma once

#include <cuda.h>

#include <cstdint>

#define FO_DEVICE __device__ __forceinline__

namespace fused_optim::cuda::hopper {

constexpr int kBox = 64, kBoxRowBytes = 2 * kBox, kBoxBytes = kBox * kBoxRowBytes;
constexpr int kWarpgroup = 128;

// Where a row's nth piece of 16 bytes lies in a box.
FO_DEVICE uint32_t swizzled(int row, int piece) {
  return row * kBoxRowBytes + (piece ^ row % 8) * 16;
}

FO_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Barrier 0 is the block's.
FO_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroup) : "memory");
}

template <int Count>
FO_DEVICE void give_up_registers_beyond() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
FO_DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// A phase ends when enough threads, and all the bytes that they expect, have arrived.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  FO_DEVICE void init(int arrivals) const {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
            address),
        "r"(arrivals)
        : "memory");
  }

  FO_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // At the barrier of the same address, in that block of the cluster.
  FO_DEVICE void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(block)
        : "memory");
  }

  FO_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred ended;"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "  @!ended bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A box's first element. What lies outside its matrix loads as zero, and is not stored.
struct Corner {
  int matrix, row, column;
};

FO_DEVICE void load_box(uint32_t box, const CUtensorMap& from, Corner at, Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(box),
      "l"(&from), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(arrived.address)
      : "memory");
}

// `blocks` has a bit for each block of the cluster that gets it.
FO_DEVICE void load_box_into(uint16_t blocks, uint32_t box, const CUtensorMap& from, Corner at,
                             Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(box),
      "l"(&from), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(arrived.address), "h"(blocks)
      : "memory");
}

// Each thread that has written to a box calls this before the box is stored.
FO_DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FO_DEVICE void store_box(uint32_t box, const CUtensorMap& to, Corner at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
      "cp.async.bulk.commit_group;" ::"r"(box),
      "l"(&to), "r"(at.column), "r"(at.row), "r"(at.matrix)
      : "memory");
}

// Until at most `Pending` of this thread's stores still read their box.
template <int Pending>
FO_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// A warp writes four 8 x 8 matrices, and each lane gives the address of one of their rows.
template <bool Transposes>
FO_DEVICE void write_matrices(uint32_t row, const uint32_t* pairs) {
  if constexpr (Transposes) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

FO_DEVICE void write_value(uint32_t address, uint16_t bits) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(bits) : "memory");
}

// A warpgroup's 64 x 256 sums. Sum 4j + 2h + i of a thread is in row 16 * warp + 8h + lane / 4, and
// in column 8j + 2 * (lane % 4) + i.
struct Accumulator {
  static constexpr int kSums = 128;
  float sums[kSums];

  // Starts adding the product of one box with four that follow each other. The sum runs along their
  // rows, or with `Transposed` along their columns. Without `adds`, it replaces the sums.
  template <bool Transposed>
  FO_DEVICE void start_product(uint32_t left, uint32_t right, bool adds) {
    constexpr int kDepth = 16, kAdvance = kDepth * (Transposed ? kBoxRowBytes : 2);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < kBox / kDepth; ++i) {
      multiply<Transposed>(descriptor(left + i * kAdvance), descriptor(right + i * kAdvance),
                           adds || i > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  FO_DEVICE void wait_for_all_but_the_last() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  FO_DEVICE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // The compiler must not read a sum before that.
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  }

 private:
  // The address, the distances between boxes and between groups of eight rows, and the swizzle.
  static FO_DEVICE uint64_t descriptor(uint32_t address) {
    return (address & 0x3ffff) / 16 | uint64_t(kBoxBytes / 16) << 16 |
           uint64_t(8 * kBoxRowBytes / 16) << 32 | uint64_t(1) << 62;
  }

  template <bool Transposed>
  FO_DEVICE void multiply(uint64_t left, uint64_t right, bool adds) {
#define FO_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FO_16(i) FO_4(i), FO_4(i + 4), FO_4(i + 8), FO_4(i + 12)
#define FO_64(i) FO_16(i), FO_16(i + 16), FO_16(i + 32), FO_16(i + 48)
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %130, 0;"
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
        "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
        "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
        "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"
        "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
        "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"
        "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
        "}, %128, %129, adds, 1, 1, %131, %131; }"
        : FO_64(0), FO_64(64)
        : "l"(left), "l"(right), "r"(int(adds)), "n"(int(Transposed)));
#undef FO_4
#undef FO_16
#undef FO_64
  }
};

}  // namespace fused_optim::cuda::hopper

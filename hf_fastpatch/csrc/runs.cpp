// Turns bytes that are in their final order already into output elements.
#include <algorithm>
#include <cstring>

#include "driver.h"
#include "finisher.h"
#include "scratch.h"
#include "writer.h"

namespace fastpatch {

void run(const RunJob& job) {
  constexpr Index kPiece = 512;
  const Kernels& kernels = *job.kernels;
  const Index bytes = bytes_of(job.element);
  const Finisher finishers[3] = {
      {kernels, job, false, 0}, {kernels, job, false, 1}, {kernels, job, false, 2}};
  Writer writer(kernels, job.streaming, kPiece * bytes, job.out, job.count * bytes);
  const Lines<uint8_t> last(1, kPiece);
  for (Index at = 0; at < job.count;) {
    const Index n = std::min(kPiece, job.run - at % job.run);
    const uint8_t* in = job.in + at;
    if (job.count - at < n + kSlack) {  // kernels read past their end
      in = static_cast<const uint8_t*>(std::memcpy(last[0], in, n));
    }
    finishers[at / job.run % 3].write(in, n, writer.next_piece());
    writer.commit(n * bytes);
    at += n;
  }
  writer.finish();
}

}  // namespace fastpatch

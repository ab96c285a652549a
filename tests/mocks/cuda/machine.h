// The machine that the mock driver plays.
//
// MOCK_GPUS is the number of GPUs, and CUDA_VISIBLE_DEVICES chooses among them. MOCK_MACHINE has
// words that say how they differ from GPUs on NVLink:
//
//   pcie             peer access is slow, and reads slower still
//   no-peer-access   access to another GPU's memory is refused
//   lost-writes      it is granted, but what is written there never arrives
//   stuck-copies     it is granted, but a copy to there never ends
//   failing-imports  another GPU's memory cannot be imported
//   no-host-pages    cuMemCreate has no host memory, as before CUDA 12.2
//   mig              they are instances of one GPU, with no peer access
//   integrated       they use the host's memory, of which the driver calls 1 MiB free
//   large-pages      they map memory in units of 16 MiB
//   no-vmm           they have no virtual memory management
#pragma once

#include <cstdlib>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace mock {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
  kAlreadyRegistered = 712,
  kNotSupported = 801,
};

// Memory that belongs to no GPU has this for its GPU's number.
constexpr int kHost = -1;

inline std::mutex lock;

inline bool machine_has(const std::string& wanted) {
  std::istringstream words(std::getenv("MOCK_MACHINE"));
  for (std::string word; words >> word;) {
    if (word == wanted) return true;
  }
  return false;
}

// The machine's number for each device of this process.
inline std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(chosen);
    for (std::string number; std::getline(list, number, ',');) gpus.push_back(std::stoi(number));
  } else {
    for (int gpu = 0; gpu < std::atoi(std::getenv("MOCK_GPUS")); ++gpu) gpus.push_back(gpu);
  }
  return gpus;
}

}  // namespace mock

#pragma once

#include <string>

namespace sluice {

// How a job's trainers share parameters.
enum class Mode {
  kSync,   // A step applies once every trainer has pushed. Deterministic.
  kAsync,  // Each push applies at once.
  kSsp,    // As kAsync, but a trainer waits when it is too far ahead of the slowest.
  kGeo,    // Trainers step on their own copies, and exchange deltas every few steps.
};

// How one end proves itself to the other. Files hold PEM.
struct Credentials {
  // The job's shared secret.
  std::string token;
  // Who signs the other end's certificate. Turns on TLS in a client, and mutual TLS in a server.
  std::string ca_file;
  // This end's own certificate and key. Turns on TLS in a server.
  std::string cert_file;
  std::string key_file;
};

}  // namespace sluice

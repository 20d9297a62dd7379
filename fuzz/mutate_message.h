#pragma once

#include <random>
#include <string>
#include <string_view>

namespace google::protobuf {
class Message;
}

namespace sluice::fuzz {

// A fuzzer that links this file defines it, to find the messages in an input and change one. It
// takes two of three turns, and libFuzzer's own changes to bytes take the third.
std::string MutateInput(std::string_view input, std::minstd_rand& random);

// Changes, adds or clears one field at any depth. Changing bytes seldom does that, since every
// enclosing length would have to change too.
void MutateMessage(google::protobuf::Message& message, std::minstd_rand& random);

}  // namespace sluice::fuzz

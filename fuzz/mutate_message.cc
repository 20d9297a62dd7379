#include "fuzz/mutate_message.h"

#include <google/protobuf/message.h>

#include <array>
#include <cmath>
#include <string>
#include <vector>

namespace sluice::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

template <typename Choices>
auto AnyOf(const Choices& choices, std::minstd_rand& random) {
  return choices[random() % choices.size()];
}

// Mostly small, and otherwise next to a power of two, where limits and overflows are.
uint64_t AnyInteger(std::minstd_rand& random) {
  if (random() % 3 != 0) return random() % 7 - 1;
  const int bit = random() % 2 == 0 ? AnyOf(std::array{31, 32, 62, 63}, random) : random() % 64;
  return (uint64_t{1} << bit) + random() % 3 - 1;
}

double AnyReal(std::minstd_rand& random) {
  return AnyOf(std::array<double, 9>{0, 1, -1, 0.5, 0.999, 1e-300, 1e300, INFINITY, NAN}, random);
}

// The names that the seeds use, and odd ones.
std::string AnyText(std::minstd_rand& random) {
  return AnyOf(std::array{"", "w", "emb", "ids", "rows", "s", "s/", "s/w", "s/t/w", "/", "..",
                          "w@GRAD", "emb@GRAD", "w@GRAD.trainer_1", "w.delta", "\nweights"},
               random);
}

// Sets a singular field, or appends to a repeated one.
void AddValue(Message& message, const FieldDescriptor* field, std::minstd_rand& random) {
  const Reflection* reflection = message.GetReflection();
  const auto write = [&](auto set, auto add, auto value) {
    (reflection->*(field->is_repeated() ? add : set))(&message, field, value);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return write(&Reflection::SetInt32, &Reflection::AddInt32, AnyInteger(random));
    case FieldDescriptor::CPPTYPE_INT64:
      return write(&Reflection::SetInt64, &Reflection::AddInt64, AnyInteger(random));
    case FieldDescriptor::CPPTYPE_UINT32:
      return write(&Reflection::SetUInt32, &Reflection::AddUInt32, AnyInteger(random));
    case FieldDescriptor::CPPTYPE_UINT64:
      return write(&Reflection::SetUInt64, &Reflection::AddUInt64, AnyInteger(random));
    case FieldDescriptor::CPPTYPE_ENUM:
      return write(&Reflection::SetEnumValue, &Reflection::AddEnumValue, AnyInteger(random));
    case FieldDescriptor::CPPTYPE_BOOL:
      return write(&Reflection::SetBool, &Reflection::AddBool, random() % 2 == 0);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return write(&Reflection::SetDouble, &Reflection::AddDouble, AnyReal(random));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return write(&Reflection::SetFloat, &Reflection::AddFloat, AnyReal(random));
    case FieldDescriptor::CPPTYPE_STRING:
      return field->is_repeated() ? reflection->AddString(&message, field, AnyText(random))
                                  : reflection->SetString(&message, field, AnyText(random));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return MutateMessage(field->is_repeated() ? *reflection->AddMessage(&message, field)
                                                : *reflection->MutableMessage(&message, field),
                           random);
  }
}

void ChangeElement(Message& message, const FieldDescriptor* field, std::minstd_rand& random) {
  const Reflection* reflection = message.GetReflection();
  const int size = reflection->FieldSize(message, field);
  const int index = static_cast<int>(random() % size);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
    return MutateMessage(*reflection->MutableRepeatedMessage(&message, field, index), random);
  }
  AddValue(message, field, random);
  reflection->SwapElements(&message, field, index, size);
  reflection->RemoveLast(&message, field);
}

}  // namespace

void MutateMessage(Message& message, std::minstd_rand& random) {
  const Reflection* reflection = message.GetReflection();
  const int count = message.GetDescriptor()->field_count();
  if (count == 0) return;
  std::vector<const FieldDescriptor*> present;
  reflection->ListFields(message, &present);
  if (present.empty() || random() % 4 == 0) {
    return AddValue(message, message.GetDescriptor()->field(random() % count), random);
  }
  const FieldDescriptor* field = AnyOf(present, random);
  if (random() % 16 == 0) return reflection->ClearField(&message, field);
  field->is_repeated() ? ChangeElement(message, field, random) : AddValue(message, field, random);
}

}  // namespace sluice::fuzz

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  char* const text = reinterpret_cast<char*>(data);
  return sluice::fuzz::MutateInput({text, size}, random).copy(text, max_size);
}

# Fails if a file includes a header from a folder that its own may not use. Every build runs it:
#   cmake -DROOT=SOURCE_DIR -P CheckLayers.cmake
cmake_minimum_required(VERSION 3.22)

# What each folder may include besides itself and the messages of proto/. An entry that ends in .h
# is one header; sluice/ is all the public ones.
set(tensors sluice/buffer.h sluice/tensor.h sluice/variable.h sluice/scope.h sluice/optimizer.h
  sluice/options.h)
set(core_uses ${tensors})
set(serde_uses ${tensors} core/ sluice/serde.h)
set(params_uses ${tensors} core/)
set(cluster_uses ${tensors} core/ sluice/job.h)
set(transport_uses ${serde_uses} serde/)
set(lower_layers ${transport_uses} params/ cluster/ sluice/job.h transport/)
set(server_uses ${lower_layers} sluice/server.h)
set(client_headers sluice/client.h sluice/fluid_client.h sluice/pending.h)
set(client_uses ${lower_layers} ${client_headers})
# A ring without a pserver meets in an embedded Server, which it starts as any user would.
set(collective_uses ${cluster_uses} cluster/ transport/ client/ ${client_headers}
  sluice/communicator.h sluice/server.h)
set(executor_uses ${tensors} core/ params/ client/ ${client_headers} collective/
  sluice/communicator.h sluice/executor.h sluice/program.h)
# The trainer moves data only through the public API. Beyond that it may use core's small utilities,
# the layers and optimizers of executor/ops/, which are not installed, and two headers for what no
# public call does: to tell whether the servers take checkpoints, and to read a checkpoint folder.
set(trainer_uses sluice/ serde/files/ executor/ops/ client/status.h core/hash.h core/log.h
  core/resume_scope.h core/status.h core/text.h core/thread/ server/checkpoint/export.h)
set(include_uses sluice/)

# The engine stays free of gRPC, so that it can be tested and fuzzed without a network. These are
# the folders of the server that may include it, and the project's headers that bring them along.
set(grpc_users "^server/(cluster|rpc|fluid)/")
set(grpc_headers "^(grpc|grpcpp)/|^sluice/serde\\.h|^serde/[a-z_]+\\.h|^server/(cluster|rpc|fluid)/")
string(APPEND grpc_headers "|^transport/([a-z_]+\\.h|channel/)")

set(problems "")
foreach(folder include core serde params cluster transport server client collective executor trainer)
  list(JOIN ${folder}_uses "|" allowed)
  file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/${folder}/*.h ${ROOT}/${folder}/*.cc
    ${ROOT}/${folder}/*.cu)
  foreach(file ${files})
    file(STRINGS ${ROOT}/${file} lines REGEX "^#include ")
    foreach(line ${lines})
      string(REGEX REPLACE "^#include [\"<]([^\">]+).*" "\\1" header "${line}")
      set(ours OFF)
      if(header MATCHES "^sluice/|\\.\\./" OR EXISTS ${ROOT}/${header})
        set(ours ON)
      endif()
      if(ours AND NOT header MATCHES "^(${folder}/|${allowed})")
        string(APPEND problems "  ${file} includes ${header}, which ${folder}/ may not use\n")
      elseif(header MATCHES "${grpc_headers}" AND file MATCHES "^(core|params|cluster|server)/"
             AND NOT file MATCHES "${grpc_users}")
        string(APPEND problems "  ${file} includes ${header}, but must stay free of gRPC\n")
      endif()
    endforeach()
  endforeach()
endforeach()
if(problems)
  message(FATAL_ERROR "${problems}cmake/CheckLayers.cmake says what each folder may include.")
endif()

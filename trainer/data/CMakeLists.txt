find_package(nlohmann_json CONFIG REQUIRED)
find_package(Iconv REQUIRED)
find_path(SLUICE_UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(SLUICE_UTF8PROC_LIBRARY utf8proc REQUIRED)
sluice_library(trainer_data PUBLIC sluice_core
  PRIVATE nlohmann_json::nlohmann_json Iconv::Iconv ZLIB::ZLIB ${SLUICE_UTF8PROC_LIBRARY})
target_include_directories(sluice_trainer_data SYSTEM PRIVATE ${SLUICE_UTF8PROC_INCLUDE_DIR})

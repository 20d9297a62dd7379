#include "cmd/trainer/data/schema.h"

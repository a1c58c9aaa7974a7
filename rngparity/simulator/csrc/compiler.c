// Stands between nvFuser and NVRTC, and hands each compilation to Python, which keeps the results.
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 1, INVALID_INPUT = 3 };  // as in nvrtc.h, which Triton does not ship

typedef struct {
  char *source, *ptx, *log;
} Program;

// Calls simulator_compiled, and returns NVRTC's status.
typedef int (*CompileHandler)(Program *program, const char *source, int count, const char *const *options);

static CompileHandler compile_handler;

// ---- Called from Python

void simulator_on_compile(CompileHandler handler) { compile_handler = handler; }

void simulator_compiled(Program *program, const char *ptx, const char *log) {
  free(program->ptx), free(program->log);
  program->ptx = strdup(ptx), program->log = strdup(log);
}

// ---- NVRTC

int nvrtcCreateProgram(Program **program, const char *source, const char *name, int headers) {
  if (headers) return INVALID_INPUT;  // nvFuser passes none
  *program = calloc(1, sizeof **program);
  return *program && ((*program)->source = strdup(source)) ? SUCCESS : OUT_OF_MEMORY;
}

int nvrtcDestroyProgram(Program **program) {
  free((*program)->source), free((*program)->ptx), free((*program)->log), free(*program);
  return *program = NULL, SUCCESS;
}

int nvrtcCompileProgram(Program *program, int count, const char *const *options) {
  return compile_handler(program, program->source, count, options);
}

// A module holds one kernel, which the simulated driver finds under any name.
int nvrtcAddNameExpression(Program *program, const char *name) { return SUCCESS; }
int nvrtcGetLoweredName(Program *program, const char *name, const char **lowered) { return *lowered = name, SUCCESS; }

static int size_of(const char *text, size_t *size) { return *size = strlen(text ?: "") + 1, SUCCESS; }
static int copy(const char *text, char *to) { return strcpy(to, text ?: ""), SUCCESS; }

int nvrtcGetPTXSize(Program *program, size_t *size) { return size_of(program->ptx, size); }
int nvrtcGetPTX(Program *program, char *to) { return copy(program->ptx, to); }
int nvrtcGetProgramLogSize(Program *program, size_t *size) { return size_of(program->log, size); }
int nvrtcGetProgramLog(Program *program, char *to) { return copy(program->log, to); }
int nvrtcGetCUBINSize(Program *program, size_t *size) { return *size = 0, SUCCESS; }
int nvrtcGetCUBIN(Program *program, char *to) { return INVALID_INPUT; }

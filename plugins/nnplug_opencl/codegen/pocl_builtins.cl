// Declarations of the built-in functions that the kernels call.
//
// PoCL parses a header of thousands of declarations for each program, which takes far longer than
// compiling a small kernel. Programs for it switch that header off and start with this instead.

#define BUILTIN __attribute__((overloadable))
#define PURE __attribute__((overloadable, const))

size_t PURE get_global_id(uint);
float PURE cos(float);
float PURE expm1(float);
float PURE fma(float, float, float);
float PURE fmod(float, float);
float PURE log(float);
float PURE log1p(float);
float PURE pow(float, float);
float PURE sin(float);
float BUILTIN vload_half(size_t, const private half *);
void BUILTIN vstore_half(float, size_t, private half *);

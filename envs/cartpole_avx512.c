#include "envs/cartpole_constants.h"

#ifdef __x86_64__
#include "envs/lanes_avx512.h"

#include "envs/cartpole_kernel.h"

TARGET void cartpole_step_avx512(control_block *block, const vecenv_io *io)
{
    step_block(block, io);
}
#endif

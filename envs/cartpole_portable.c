#include "envs/cartpole_constants.h"

#include "envs/lanes_portable.h"

#include "envs/cartpole_kernel.h"

TARGET void cartpole_step_portable(control_block *block, const vecenv_io *io)
{
    step_block(block, io);
}

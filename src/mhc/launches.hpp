#pragma once

// The steps that pass over the residual on a GPU.

#include "mhc/steps.hpp"

namespace warpsmith::mhc {

void launch_step(const Chain& step, const Target& target);
void launch_step(const PostBackward& step, const Target& target);
void launch_step(const Project& step, const Target& target);
void launch_step(const ProjectBackward& step, const Target& target);

}  // namespace warpsmith::mhc

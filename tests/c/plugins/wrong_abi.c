#include <vecenv/plugin.h>

const vecenv_plugin *vecenv_plugin_entry(void)
{
    static const vecenv_plugin plugin = {.size = sizeof plugin, .abi = 999};
    return &plugin;
}

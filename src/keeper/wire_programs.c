#include <bpf/bpf.h>
#include <errno.h>
#include <linux/if_link.h>

#include "keeper/wire.h"

/* Linux 6.6's, which older headers lack. */
#define ATTACH_TCX_INGRESS ((enum bpf_attach_type)46)
#define ATTACH_TCX_EGRESS ((enum bpf_attach_type)47)
#define ATTACH_FIRST (1U << 3)

alignas(8) static const unsigned char compiled[] = {
#embed BPF_OBJECT
};

struct bpf_object *wire_load(void)
{
    LIBBPF_OPTS(bpf_object_open_opts, options, .object_name = "shunt");
    struct bpf_object *object = bpf_object__open_mem(compiled, sizeof compiled, &options);
    int error = object ? bpf_object__load(object) : -errno;

    if (!error)
        return object;
    bpf_object__close(object);
    errno = -error;
    return NULL;
}

int wire_map(const struct bpf_object *object, const char *name)
{
    return bpf_object__find_map_fd_by_name(object, name);
}

int wire_program(const struct bpf_object *object, const char *name)
{
    return bpf_program__fd(bpf_object__find_program_by_name(object, name));
}

/* We stand nearest to the IP stack, so that others' programs treat our packets as they do its. */
int wire_attach(const struct bpf_object *object, unsigned ifindex, bool ingress)
{
    LIBBPF_OPTS(bpf_link_create_opts, options, .flags = ingress ? 0 : ATTACH_FIRST);
    return bpf_link_create(wire_program(object, ingress ? "on_ingress" : "on_egress"), (int)ifindex,
                           ingress ? ATTACH_TCX_INGRESS : ATTACH_TCX_EGRESS, &options);
}

int wire_attach_xdp(const struct bpf_object *object, unsigned ifindex)
{
    LIBBPF_OPTS(bpf_link_create_opts, options, .flags = XDP_FLAGS_DRV_MODE);
    return bpf_link_create(wire_program(object, "on_xdp"), (int)ifindex, BPF_XDP, &options);
}

bool wire_kernel_has_tcx(void)
{
    LIBBPF_OPTS(bpf_prog_query_opts, options);
    return bpf_prog_query_opts(LOOPBACK_IFINDEX, ATTACH_TCX_INGRESS, &options) != -EINVAL;
}

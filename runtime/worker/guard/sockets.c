/* Tells whether an address belongs to a traced process, such as a simulator that the env
 * started. */
#include <arpa/inet.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>

#include "runtime/worker/guard/tracer.h"

typedef enum owner { OWNER_NOBODY, OWNER_TRACED, OWNER_OTHER } owner;

/* Display servers, name caches and the GPU driver: talking to them changes nothing that lasts. */
static const char *const harmless_peers[] = {"/.X11-unix/", "/wayland-", "/nscd/", "nvidia"};

enum { INTERNET_TABLES = 4 };
static const char *const internet_tables[INTERNET_TABLES] = {"tcp", "tcp6", "udp", "udp6"};

static bool is_harmless(const char *name)
{
    for (size_t i = 0; i < sizeof harmless_peers / sizeof harmless_peers[0]; i++) {
        if (strstr(name, harmless_peers[i])) {
            return true;
        }
    }
    return false;
}

const char *column_of(const char *line, int index)
{
    for (line += strspn(line, " "); index > 0; index--) {
        line += strcspn(line, " ");
        line += strspn(line, " ");
    }
    return line;
}

/* A forked worker holds the learner's listening sockets too. */
static bool is_inherited(const tracer *self, file_id socket)
{
    FOR_EACH (const descriptor, old, &self->open_at_start) {
        if (S_ISSOCK(old->type) && old->id.inode == socket.inode) {
            return true;
        }
    }
    return false;
}

/* Looks in a table of /proc/net for sockets whose address, in one column, ends in `wanted`. */
static owner owner_in(const tracer *self, const char *table, int address_at, const char *wanted,
                      int inode_at)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/net/%s", table);
    FILE *rows = fopen(line, "re");
    owner found = OWNER_NOBODY;
    while (rows && found != OWNER_TRACED && fgets(line, sizeof line, rows)) {
        const char *address = column_of(line, address_at);
        size_t size = strcspn(address, " \n");
        file_id id = {.inode = strtoull(column_of(line, inode_at), NULL, 10)};
        if (id.inode && size >= strlen(wanted) &&
            strncmp(address + size - strlen(wanted), wanted, strlen(wanted)) == 0) {
            found =
                !is_inherited(self, id) && tracer_sees_open(self, id) ? OWNER_TRACED : OWNER_OTHER;
        }
    }
    if (rows) {
        fclose(rows);
    }
    return found;
}

static owner owner_of_port(const tracer *self, unsigned port)
{
    char wanted[8];
    snprintf(wanted, sizeof wanted, ":%04X", port);
    owner found = OWNER_NOBODY;
    for (size_t i = 0; found == OWNER_NOBODY && i < INTERNET_TABLES; i++) {
        found = owner_in(self, internet_tables[i], 1, wanted, 9);
    }
    return found;
}

static owner owner_of_internet(const tracer *self, const struct sockaddr_storage *address,
                               char name[PATH_MAX])
{
    const struct sockaddr_in *old = (const struct sockaddr_in *)address;
    const struct sockaddr_in6 *new = (const struct sockaddr_in6 *)address;
    bool is_old = address->ss_family == AF_INET;
    char host[INET6_ADDRSTRLEN] = "";
    inet_ntop(address->ss_family, is_old ? (const void *)&old->sin_addr : &new->sin6_addr, host,
              sizeof host);
    unsigned port = ntohs(is_old ? old->sin_port : new->sin6_port);
    snprintf(name, PATH_MAX, "port %u of %s", port, host);
    bool is_local = strncmp(host, "127.", 4) == 0 || strncmp(host, "::ffff:127.", 11) == 0 ||
                    !strcmp(host, "::1") || !strcmp(host, "0.0.0.0") || !strcmp(host, "::");
    return is_local ? owner_of_port(self, port) : OWNER_OTHER;
}

static owner owner_of_path(const tracer *self, const struct sockaddr_un *address,
                           char name[PATH_MAX])
{
    bool is_abstract = address->sun_path[0] == '\0';
    snprintf(name, PATH_MAX, "%s%s", is_abstract ? "@" : "", address->sun_path + is_abstract);
    if (is_harmless(name)) {
        return OWNER_NOBODY;
    }
    /* The table has the path as its owner spelled it, which may be another way. */
    const char *last = strrchr(name, '/');
    owner found = owner_in(self, "unix", 7, last ? last + 1 : name, 6);
    struct stat file;
    return found == OWNER_NOBODY && stat(name, &file) == 0 ? OWNER_OTHER : found;
}

bool sockets_reach_outside(tracer *self, const task *own, uint64_t address, size_t size,
                           char name[PATH_MAX])
{
    struct sockaddr_storage peer = {0};
    tracee_read(own->id, address, &peer, size < sizeof peer ? size : sizeof peer - 1);
    snprintf(name, PATH_MAX, "a socket of family %d", peer.ss_family);
    owner found = OWNER_OTHER;
    if (peer.ss_family == AF_INET || peer.ss_family == AF_INET6) {
        found = owner_of_internet(self, &peer, name);
    } else if (peer.ss_family == AF_UNIX) {
        found = owner_of_path(self, (const struct sockaddr_un *)&peer, name);
    } else if (peer.ss_family == AF_NETLINK || peer.ss_family == AF_UNSPEC) {
        found = OWNER_NOBODY;
    }
    self->has_own_client |= found == OWNER_TRACED;
    return found == OWNER_OTHER;
}

/* Sockets that are connected already */

enum { ROW_SIZE = 512 };

static bool find_row(const char *table, int inode_at, uint64_t inode, char row[ROW_SIZE])
{
    snprintf(row, ROW_SIZE, "/proc/net/%s", table);
    FILE *rows = fopen(row, "re");
    bool is_found = false;
    while (rows && !is_found && fgets(row, ROW_SIZE, rows)) {
        is_found = strtoull(column_of(row, inode_at), NULL, 10) == inode;
    }
    if (rows) {
        fclose(rows);
    }
    return is_found;
}

/* The inode at the other end of a Unix socket, or 0 if there is none or the kernel does not say. */
static uint64_t peer_of(uint64_t inode)
{
    struct {
        struct nlmsghdr head;
        struct unix_diag_req body;
    } request = {{.nlmsg_len = sizeof request,
                  .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                  .nlmsg_flags = NLM_F_REQUEST},
                 {.sdiag_family = AF_UNIX,
                  .udiag_ino = (uint32_t)inode,
                  .udiag_show = UDIAG_SHOW_PEER,
                  .udiag_cookie = {UINT32_MAX, UINT32_MAX}}};
    struct {
        struct nlmsghdr head;
        struct unix_diag_msg body;
        struct nlattr first;
        uint32_t peer;
    } reply = {0};
    int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    bool is_answered = kernel >= 0 && send(kernel, &request, sizeof request, 0) > 0 &&
                       recv(kernel, &reply, sizeof reply, 0) == sizeof reply;
    descriptor_close(&kernel);
    return is_answered && reply.head.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                   reply.first.nla_type == UNIX_DIAG_PEER
               ? reply.peer
               : 0;
}

/* "0100007F:1F90" is port 8080 of 127.0.0.1. */
static bool has_traced_peer(const tracer *self, const char *table, const char *row)
{
    char peer[64];
    const char *address = column_of(row, 2);
    snprintf(peer, sizeof peer, "%.*s", (int)strcspn(address, " "), address);
    const char *port = strchr(peer, ':');
    bool is_listening = port && strcmp(port, ":0000") == 0;
    bool is_loopback = port && port - peer >= 8 &&
                       (strncmp(port - 2, "7F", 2) == 0 || strncmp(port - 8, "01000000", 8) == 0);
    return is_listening || (is_loopback ? owner_of_port(self, (unsigned)strtoul(port + 1, NULL, 16))
                                        : owner_in(self, table, 1, peer, 9)) == OWNER_TRACED;
}

bool socket_leads_outside(const tracer *self, file_id id)
{
    char row[ROW_SIZE];
    for (size_t i = 0; i < INTERNET_TABLES; i++) {
        if (find_row(internet_tables[i], 9, id.inode, row)) {
            return !has_traced_peer(self, internet_tables[i], row);
        }
    }
    file_id peer = {.inode = peer_of(id.inode)};
    return !peer.inode || !(tracer_sees_open(self, peer) ||
                            (find_row("unix", 6, peer.inode, row) && is_harmless(row)));
}

/* Preloaded into the gateway: every host name stands for the addresses in the file `addresses`. */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

struct entry {
    struct addrinfo info;
    struct sockaddr_in address;
};

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    *found = NULL;
    FILE *file = fopen("addresses", "r");
    for (char line[32]; file && fscanf(file, "%31s", line) == 1;) {
        struct entry *entry = calloc(1, sizeof *entry);
        entry->address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(line)};
        entry->info = (struct addrinfo){.ai_family = AF_INET, .ai_addrlen = sizeof entry->address,
                                        .ai_addr = (struct sockaddr *)&entry->address, .ai_next = *found};
        *found = &entry->info;
    }
    if (file) fclose(file);
    return *found ? 0 : EAI_NONAME;
}

void freeaddrinfo(struct addrinfo *info) {
    for (struct addrinfo *next; info; info = next) {
        next = info->ai_next;
        free(info);
    }
}

/* An LD_PRELOAD library that intercepts a daemon's file calls and injects faults. disk.rs controls it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The fields of the shared control file, in the order of `ControlField` in disk.rs. */
enum {
    OPERATION_COUNT,
    FAIL_AT_OPERATION,
    KILL_AT_OPERATION,
    IS_FULL,
    FAILS_SYNCS,
    BLOCKS_SYNCS,
    BLOCKS_WRITES,
    IS_READ_ONLY,
    SKIPS_COPIES,
    BLOCKED_CALL_COUNT,
    CONTROL_FIELD_COUNT,
};

static _Atomic int64_t *control;
static int shadow_fd;
static pthread_mutex_t shadow_mutex = PTHREAD_MUTEX_INITIALIZER;

static int open_raw(int dir, const char *name, int flags, int mode) {
    return syscall(SYS_openat, dir, name, flags, mode);
}

__attribute__((constructor)) static void map_control_file(void) {
    shadow_fd = open_raw(AT_FDCWD, getenv("KVD_TEST_DISK"), O_RDONLY | O_CLOEXEC, 0);
    int control_fd = open_raw(shadow_fd, "control", O_RDWR, 0);
    control = mmap(NULL, CONTROL_FIELD_COUNT * sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, control_fd, 0);
    if (control == MAP_FAILED) abort();
    close(control_fd);
}

/* Counts an operation that modifies the disk. Returns the errno with which it must fail, or 0. */
static int inject_error(int needs_space) {
    int64_t operation_number = ++control[OPERATION_COUNT];
    if (operation_number == control[KILL_AT_OPERATION]) {
        kill(getpid(), SIGKILL);
        for (;;) pause();
    }
    if (operation_number == control[FAIL_AT_OPERATION]) return errno = EIO;
    if (control[IS_READ_ONLY]) return errno = EROFS;
    return needs_space && control[IS_FULL] ? errno = ENOSPC : 0;
}

static void block_while_set(int field) {
    if (!control[field]) return;
    control[BLOCKED_CALL_COUNT]++;
    while (control[field]) usleep(1000);
    control[BLOCKED_CALL_COUNT]--;
}

static int is_regular_file(int fd) {
    struct stat metadata;
    return fd > 2 && fstat(fd, &metadata) == 0 && S_ISREG(metadata.st_mode);
}

/* Adds a hard link, so that the inode number is not reused. */
static void pin_inode(int dir, const char *name, ino_t inode) {
    char link_name[64];
    snprintf(link_name, sizeof link_name, "pin-%ju", (uintmax_t)inode);
    linkat(dir, name, shadow_fd, link_name, AT_SYMLINK_FOLLOW);
}

/* Saves a file's contents or a directory's entries, as the state that survives a power loss. */
static void save_shadow_copy(int fd, int has_failed) {
    char path[64], name[64], failure_marker[64], bytes[65536];
    struct stat metadata;
    fstat(fd, &metadata);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    snprintf(name, sizeof name, "%ju", (uintmax_t)metadata.st_ino);
    snprintf(failure_marker, sizeof failure_marker, "failed-%ju", (uintmax_t)metadata.st_ino);
    pin_inode(AT_FDCWD, path, metadata.st_ino);
    /* Linux drops the pages that it could not write, and reports success from then on. */
    if (has_failed && S_ISREG(metadata.st_mode))
        close(open_raw(shadow_fd, failure_marker, O_CREAT | O_WRONLY, 0600));
    if (has_failed || faccessat(shadow_fd, failure_marker, F_OK, 0) == 0) return;

    int source_fd = open_raw(AT_FDCWD, path, O_RDONLY, 0);
    int copy_fd = open_raw(shadow_fd, "copy", O_CREAT | O_TRUNC | O_WRONLY, 0600);
    if (S_ISDIR(metadata.st_mode)) {
        DIR *dir = fdopendir(source_fd);
        for (struct dirent *entry; (entry = readdir(dir));) {
            if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
            pin_inode(source_fd, entry->d_name, entry->d_ino);
            char kind = entry->d_type == DT_DIR ? 'd' : 'f';
            dprintf(copy_fd, "%c %ju %s\n", kind, (uintmax_t)entry->d_ino, entry->d_name);
        }
        closedir(dir);
    } else {
        off_t remaining = metadata.st_size;
        for (ssize_t len; remaining > 0 && (len = read(source_fd, bytes, sizeof bytes)) > 0; remaining -= len)
            syscall(SYS_write, copy_fd, bytes, len < remaining ? len : remaining);
        close(source_fd);
    }
    close(copy_fd);
    syscall(SYS_renameat2, shadow_fd, "copy", shadow_fd, name, 0);
}

int fsync(int fd) {
    block_while_set(BLOCKS_SYNCS);
    int has_failed = inject_error(0) || control[FAILS_SYNCS];
    pthread_mutex_lock(&shadow_mutex);
    if (!control[SKIPS_COPIES]) save_shadow_copy(fd, has_failed);
    pthread_mutex_unlock(&shadow_mutex);
    errno = EIO;
    return -has_failed;
}

int fdatasync(int fd) { return fsync(fd); }

/* A write that fails with EIO or ENOSPC still writes half of its bytes. */
static ssize_t intercept_write(long syscall_number, int fd, const void *bytes, size_t len, off64_t offset) {
    if (!is_regular_file(fd)) return syscall(syscall_number, fd, bytes, len, offset);
    block_while_set(BLOCKS_WRITES);
    struct stat metadata;
    fstat(fd, &metadata);
    int error = inject_error(syscall_number != SYS_pwrite64 || offset + (off64_t)len > metadata.st_size);
    if (error == EROFS) return -1;
    ssize_t bytes_written = syscall(syscall_number, fd, bytes, error ? len / 2 : len, offset);
    return error ? errno = error, -1 : bytes_written;
}

ssize_t write(int fd, const void *bytes, size_t len) { return intercept_write(SYS_write, fd, bytes, len, 0); }

ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t offset) {
    return intercept_write(SYS_pwrite64, fd, bytes, len, offset);
}

#define OPEN(dir)                                                                                    \
    va_list varargs;                                                                                 \
    va_start(varargs, flags);                                                                        \
    int is_create = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                             \
    int mode = is_create ? va_arg(varargs, int) : 0;                                                 \
    va_end(varargs);                                                                                 \
    if (is_create && inject_error(!(flags & O_CREAT) || faccessat(dir, name, F_OK, 0))) return -1;   \
    return open_raw(dir, name, flags, mode)

int open64(const char *name, int flags, ...) { OPEN(AT_FDCWD); }
int openat(int dir, const char *name, int flags, ...) { OPEN(dir); }

int ftruncate64(int fd, off64_t len) { return inject_error(0) ? -1 : syscall(SYS_ftruncate, fd, len); }
int mkdir(const char *name, mode_t mode) {
    return inject_error(1) ? -1 : syscall(SYS_mkdirat, AT_FDCWD, name, mode);
}
int unlinkat(int dir, const char *name, int flags) {
    return inject_error(0) ? -1 : syscall(SYS_unlinkat, dir, name, flags);
}
int unlink(const char *name) { return unlinkat(AT_FDCWD, name, 0); }
int rmdir(const char *name) { return unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }

int renameat(int old_dir, const char *old_name, int new_dir, const char *new_name) {
    return inject_error(0) ? -1 : syscall(SYS_renameat2, old_dir, old_name, new_dir, new_name, 0);
}

int rename(const char *old_name, const char *new_name) {
    return renameat(AT_FDCWD, old_name, AT_FDCWD, new_name);
}

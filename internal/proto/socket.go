package proto

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// SystemSocket is where a daemon that serves all users listens, for members of SystemGroup.
const (
	SystemSocket = "/run/p2pd/p2pd.sock"
	SystemGroup  = "p2pd"
)

// UserSockets lists where this user's own daemon may be. A daemon takes the first. Clients try them all,
// because a batch job often lacks the XDG_RUNTIME_DIR that the daemon was started with.
func UserSockets() []string {
	paths := []string{fmt.Sprintf("/tmp/p2pd-%d/p2pd.sock", os.Getuid()), fmt.Sprintf("/run/user/%d/p2pd/p2pd.sock", os.Getuid())}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); dir != "" {
		first := filepath.Join(dir, "p2pd", "p2pd.sock")
		return append([]string{first}, slices.DeleteFunc(paths, func(path string) bool { return path == first })...)
	}
	return paths
}

// SameUser tells whether the other end belongs to this process's user.
func SameUser(socket *net.UnixConn) (same bool) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
			same = err == nil && int(peer.Uid) == os.Getuid()
		})
	}
	return same
}

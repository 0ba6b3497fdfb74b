package proto

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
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

package headroom

import "github.com/KimMachineGun/automemlimit/memlimit"

// Memory returns the bytes that the machine has, or the limit of this process's cgroup if that is lower.
func Memory() int64 {
	installed, _ := memlimit.FromSystem() // on Linux it cannot fail
	if limit, err := memlimit.FromCgroup(); err == nil {
		return int64(min(limit, installed))
	}
	return int64(installed)
}

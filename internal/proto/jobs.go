package proto

import (
	"strings"

	"p2pd/internal/abridge"
)

// maxJobsNamed keeps a hint short on a host that many jobs share.
const maxJobsNamed = 4

// JobRemedy says how weights reach a worker that is not part of the job that publishes them.
const JobRemedy = "for workers outside the job, run `p2pd serve` on its hosts and on theirs, as one cluster, and publish through connect()"

// JobHint ends an error of a client that may have looked for a job's weights in the wrong place.
// It is empty unless a job's own daemon runs on this host. python/src/p2pd/_jobs.py is its twin.
func JobHint() string {
	sockets := PrivateSockets()
	if len(sockets) == 0 {
		return ""
	}
	return strings.Join([]string{
		"",
		"a job on this host runs its own daemon, at " + abridge.List(sockets, maxJobsNamed) + ", and no other cluster sees what is published there",
		"to fetch that while the job runs, set P2PD_SOCKET to that socket, as the job's user",
		JobRemedy,
	}, "; ")
}

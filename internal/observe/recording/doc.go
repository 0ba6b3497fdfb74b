// Package recording runs profiles across nodes.
//
// Every node has a [Recorder], which holds buffers of what happens there. The [Controller] on a client's own node
// commands the recorders of any nodes, gathers their records, and gives the client the result a page at a time.
//
//	topics.go      is what a controller asks of a recorder
//	recorder.go    answers that, and spans.go collects what clients add
//	controller.go  takes a client's requests; start.go, command.go, gather.go and export.go follow a profile's life
//	join.go        lets a client act on a recording that another has started, on any node
//
// A recording is in one of three states. Pause and resume move it between the first two. Stop, or the end of its
// duration, moves it to the last for good.
//
//	recording ⇄ paused → stopped
//
// A recorder keeps it until it is discarded, or until its controller has not renewed its lease for the grace period.
package recording

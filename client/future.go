package client

// Message is what a receive got.
type Message struct {
	Source int
	// Tensors are in the sender's order.
	Tensors []Tensor
}

// Future is an operation in flight. The context that started it cancels it.
type Future struct {
	op      *operation
	tensors []Tensor
}

// Done is closed when the operation has ended.
func (f *Future) Done() <-chan struct{} { return f.op.done }

// Wait returns when the operation has ended. The message of a send or a collective is empty.
func (f *Future) Wait() (Message, error) {
	<-f.op.done
	if f.op.err != nil {
		return Message{}, f.op.err
	}
	if f.op.receive == nil {
		return Message{}, nil
	}
	return Message{Source: f.op.receive.source, Tensors: f.tensors}, nil
}

func (f *Future) err() error {
	_, err := f.Wait()
	return err
}

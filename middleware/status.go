package middleware

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

// HTTPStatus returns nil for a status below 400, and otherwise a marked error.
// 408, 425, 429 and 5xx other than 501 and 505 are transient, and honour
// Retry-After; the rest are permanent.
func HTTPStatus(response *http.Response) error {
	code := response.StatusCode
	if code < http.StatusBadRequest {
		return nil
	}
	verdict := Verdict{Class: deadletter.ClassPermanent, Rule: "http " + strconv.Itoa(code)}
	if httpCanHeal(code) {
		verdict.Class, verdict.RetryAfter = deadletter.ClassTransient, parseRetryAfter(response.Header.Get("Retry-After"))
	}
	status := strings.TrimSpace(fmt.Sprintf("HTTP %d %s", code, http.StatusText(code)))
	if request := response.Request; request != nil && request.URL != nil {
		// The rest of the URL may hold credentials.
		return mark(fmt.Errorf("%s %s%s: %s", request.Method, request.URL.Host, request.URL.Path, status), verdict)
	}
	return mark(fmt.Errorf("%s", status), verdict)
}

func httpCanHeal(code int) bool {
	switch code {
	case http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests:
		return true
	case http.StatusNotImplemented, http.StatusHTTPVersionNotSupported:
		return false
	default:
		return code >= http.StatusInternalServerError
	}
}

func parseRetryAfter(header string) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := http.ParseTime(header); err == nil {
		return max(time.Until(date), 0)
	}
	return 0
}

// grpcPermanent lists the codes that a retry of the same request cannot change.
var grpcPermanent = map[uint32]bool{
	3:  true, // InvalidArgument
	5:  true, // NotFound
	6:  true, // AlreadyExists
	7:  true, // PermissionDenied
	9:  true, // FailedPrecondition
	11: true, // OutOfRange
	12: true, // Unimplemented
	15: true, // DataLoss
	16: true, // Unauthenticated
}

// GRPCStatus marks err by its gRPC code: GRPCStatus(status.Code(err), err).
// Canceled, Unknown, DeadlineExceeded, ResourceExhausted, Aborted, Internal and
// Unavailable are transient; the rest are permanent.
func GRPCStatus[Code ~uint32](code Code, err error) error {
	verdict := Verdict{Class: deadletter.ClassTransient, Rule: fmt.Sprint("grpc ", code)}
	if grpcPermanent[uint32(code)] {
		verdict.Class = deadletter.ClassPermanent
	}
	return mark(err, verdict)
}

// Why a request failed, in words. The codes are those of meter/outcome.py.

const BY_ERROR = {
  engine_refused: "The engine refused the request.",
  engine_failed: "The engine answered with an error.",
  engine_unreachable: "The proxy could not connect to the engine.",
  engine_unanswered: "The engine closed the connection without an answer.",
  error_event: "The engine reported an error in the stream.",
  answer_too_large: "The engine's answer was larger than the proxy holds.",
  proxy_fault: "The proxy failed: see its log.",
  cut_off: "The engine's connection broke in the middle of the answer.",
  unfinished: "The engine ended the stream before the answer was finished.",
  aborted: "The engine gave up on the request.",
  drain_timeout: "The proxy stopped before the answer was finished.",
  client_left: "The client left before the answer was finished.",
  connect_timeout: "Connecting to the engine took too long.",
  upload_timeout: "The client took too long to send the request.",
  engine_timeout: "The engine was silent for too long.",
  body_too_large: "The request was larger than the proxy accepts.",
  body_too_deep: "The request's JSON was nested too deeply.",
  websocket: "The proxy does not relay WebSockets.",
  too_many_streams: "The proxy had as many open requests as it accepts.",
  too_many_connections: "The proxy had as many connections as it accepts.",
  too_many_bytes: "The proxy held as many bytes of requests as it accepts.",
  out_of_descriptors: "The proxy ran out of file descriptors.",
  draining: "The proxy was stopping.",
  engine_overloaded: "The engine's queue was full, so it turned the request away.",
};

// For traces that were written without a code.
const BY_OUTCOME = {
  client_error: BY_ERROR.engine_refused,
  engine_error: "The engine failed, or could not be reached.",
  truncated: "The answer was cut off before it was finished.",
  cancelled: BY_ERROR.client_left,
  timeout: "A time limit of the proxy ran out.",
  rejected: "The proxy turned the request away.",
};

// What vLLM means by the status of a refusal. Its message may quote the prompt, and is not kept.
const BY_REFUSAL = {
  400: "The engine found the request invalid: most often, its prompt is too long for the context.",
  401: "The engine did not accept the API key.",
  403: "The engine did not accept the API key.",
  404: "The engine does not know the model that was asked for, or the route.",
  422: "The engine could not read the request's fields.",
  429: "The engine asked the client to slow down.",
};

export function reasonOf({ outcome, error, status }) {
  const refusal = outcome === "client_error" ? BY_REFUSAL[status] : undefined;
  const sentence = refusal ?? BY_ERROR[error] ?? BY_OUTCOME[outcome];
  return error ? `${sentence} (${error})` : sentence;
}

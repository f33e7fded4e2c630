export { connect } from "./client.js";
export type {
  BatchOptions,
  BatchReceipt,
  Client,
  ConnectOptions,
  HistoryOptions,
  HistoryPage,
  PublishOptions,
  RequestOptions,
} from "./client.js";
export type { ConnectionState, TokenSource } from "./connection.js";
export { OwlpostError, type ErrorKind, type Outcome } from "./error.js";
export type { Job } from "./job.js";
export type { Message, MessageOptions, NewMessage, Payload } from "./message.js";
export type { Receipt } from "./publisher.js";
export type {
  Delivery,
  Gap,
  ReadOptions,
  StartOptions,
  SubscribeOptions,
  Subscription,
  SubscriptionStatus,
} from "./subscription.js";
export type { CurrentValues, ValuesOptions } from "./values.js";
export type { PullOptions, QueueOptions, WorkOptions } from "./worker.js";
